#!/usr/bin/env bash
# Runs a command in the current directory, on a temporary one-node Slurm cluster. Start it in new network and PID namespaces.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
work_directory=$(mktemp -d)
chmod 755 "$work_directory"
mkdir "$work_directory/state" "$work_directory/spool"
export SLURM_CONF=$work_directory/slurm.conf
cat > "$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$work_directory/munge.sock
StateSaveLocation=$work_directory/state
SlurmdSpoolDir=$work_directory/spool
SlurmctldPidFile=$work_directory/slurmctld.pid
SlurmdPidFile=$work_directory/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
NodeName=localhost CPUs=4 RealMemory=4000
PartitionName=test Nodes=ALL Default=YES
END

ip link set lo up
ip address add 127.0.0.2/8 dev lo  # without a second address, localhost does not resolve
mungekey --create --keyfile "$work_directory/key"
munged --foreground --force --socket "$work_directory/munge.sock" --key-file "$work_directory/key" --pid-file "$work_directory/munged.pid" \
  --seed-file "$work_directory/seed" &> munged.log &
daemons=($!)
trap 'kill "${daemons[@]}"; wait; rm -r "$work_directory"' EXIT
until [ -S "$work_directory/munge.sock" ]; do sleep 0.1; done
slurmctld -D &> slurmctld.log &
daemons+=($!)
slurmd -D -N localhost &> slurmd.log &
daemons+=($!)
until sinfo --noheader --states idle --format %N | grep -q localhost; do sleep 0.2; done
"$@"
