#!/usr/bin/env bash
# The runs behind the figures of speaker audits. Usage: speaker_audit_figures.sh PART [SEED]
# Each part's reports are in outputs/speaker_audits/SEED. Running it again resumes, and the parts share their models.
set -euo pipefail
part=${1:?central, federated, deployed, deployed_default_references or from_scratch}
seed=${2:-701}
output_directory=outputs/speaker_audits/$seed

run_sweep() {
  fedbench -m logger=none "seed=$seed" "hydra.sweep.dir=$output_directory/$part" \
    attack=speaker_audit,audio_auditor,audio_auditor_2021 attack.recordings=trained,unseen "$@"
}
audit_saved_recognizer() {
  fedbench logger=none "seed=$seed" "hydra.run.dir=$output_directory/saved" attack=speaker_audit model=whisper_tiny model.save=true
  python "$(dirname "$0")/audit_saved_recognizer.py" "$output_directory/saved" "$@"
}

case $part in
central)
  run_sweep model=whisper_tiny ;;
federated)
  run_sweep model=whisper_tiny fl=fedadam ;;
deployed)
  audit_saved_recognizer ;;
deployed_default_references)
  audit_saved_recognizer --references=default ;;
from_scratch)
  run_sweep attack.queries=1,8 ;;
*)
  echo "Unknown part: $part." >&2; exit 2 ;;
esac
