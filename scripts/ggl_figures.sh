#!/usr/bin/env bash
# The sweeps behind the figures of GGL. Usage: ggl_figures.sh PART [overrides, such as attack.victims=4]
# DEFENSES=clip,noise selects defenses, and must include clip.
# Each part's report is in outputs/ggl/PART. Running it again resumes, from the last finished face.
set -euo pipefail
part=${1:?ggl, inversion, cma_only, ablation or torchvision}
extra_overrides=("${@:2}")
model=resnet18_cifar

run_sweep() {
  fedbench -m logger=none hardware.threads=1 "hydra.sweep.dir=outputs/ggl/$part" \
    dataset=celeba "model=$model" fl.clients=8 seed=701 \
    "defense=${DEFENSES:-clip,noise,sparsify,soteria}" defense.clip.per_layer=false "$@" "${extra_overrides[@]}"
}

case $part in
ggl | inversion)
  run_sweep "attack=$part" ;;
cma_only) # 7,200 evaluations per face
  run_sweep attack=ggl attack.refinement.steps=0 attack.cma.generations=400 ;;
ablation)
  run_sweep attack=ggl prior=pca,dcgan
  run_sweep attack=ggl attack.cma.generations=1 ;;
torchvision)
  model=resnet18
  run_sweep attack=ggl ;;
*)
  echo "Unknown part: $part." >&2; exit 2 ;;
esac
