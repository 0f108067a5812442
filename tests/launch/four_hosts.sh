#!/usr/bin/env bash
# Make a Slurm cluster of four hosts, node1 to node4, and run the given command on its controller.
# Each host is a network namespace with its own name, and a bridge connects them to nothing else.
#
# Run this in new network, mount, UTS and PID namespaces, so that it cannot touch the machine's
# network and all of its processes end with it. FOLDER is an empty folder.
set -euo pipefail
(($$ == 1))

mount -t tmpfs none /run
hostname controller
printf '127.0.0.1 localhost\n10.0.0.254 controller\n' >"$FOLDER/hosts"
ip link set lo up
ip link add switch type bridge
ip address add 10.0.0.254/24 dev switch
ip link set switch up
for number in 1 2 3 4; do
  ip netns add "node$number"
  ip link add "port$number" type veth peer name cable netns "node$number"
  ip link set "port$number" master switch up
  ip -n "node$number" address add "10.0.0.$number/24" dev cable
  ip -n "node$number" link set cable up
  ip -n "node$number" link set lo up
  echo "10.0.0.$number node$number" >>"$FOLDER/hosts"
done
mount --bind "$FOLDER/hosts" /etc/hosts

mkdir /run/slurm
export SLURM_CONF=/run/slurm/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=controller
AuthInfo=socket=/run/slurm/munge.socket
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm/%n
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/%n.pid
SlurmctldLogFile=$FOLDER/slurmctld.log
SlurmdLogFile=$FOLDER/%n.log
NodeName=node[1-4] CPUs=2
PartitionName=test Nodes=ALL Default=YES
END
(umask 077 && head -c 64 /dev/urandom >/run/slurm/munge.key)
munged --force --socket=/run/slurm/munge.socket --key-file=/run/slurm/munge.key \
  --pid-file=/run/slurm/munge.pid --seed-file=/run/slurm/munge.seed --log-file=/run/slurm/munge.log
slurmctld
for number in 1 2 3 4; do
  nsenter "--net=/run/netns/node$number" unshare --uts sh -c "hostname node$number && exec slurmd"
done
"$@"
