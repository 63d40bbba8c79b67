#!/busybox sh
# Process 1 of the virtual machine. It mounts the host's files, and starts systemd with one service, which runs commands.
# The kernel's command line gives it SHARED, the one directory that it may write to on the host.
set -e
/busybox mkdir -p /bin /host
/busybox --install -s /bin
export PATH=/bin
for module in /modules/*; do insmod "$module"; done

mount -t 9p -o trans=virtio,msize=524288,cache=loose,ro host /host
mount -t 9p -o trans=virtio,msize=524288 shared "/host$SHARED"
for dir in run var/lib var/log; do mount -t tmpfs -o mode=755 tmpfs "/host/$dir"; done
ip link set lo up
ip link set eth0 up
ip address add "$ADDRESS/24" dev eth0

mkdir -p /host/run/systemd/system
cat >/host/run/commands <<END
stty raw -echo
echo ready
while read -r script; do sh -e "\$script" >"\$script.out" 2>&1 </dev/null; echo \$?; done
END
cat >/host/run/systemd/system/commands.service <<END
[Unit]
DefaultDependencies=no
[Service]
ExecStart=/bin/sh -c 'exec sh /run/commands </dev/ttyS1 >/dev/ttyS1'
END
exec switch_root /host /lib/systemd/systemd --unit=commands.service
