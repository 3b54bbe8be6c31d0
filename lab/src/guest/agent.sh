# shellcheck shell=bash
# Runs in a guest. Each line on the serial port asks for the script in the shared folder, and is answered with its status.
export HOME=/root DEBIAN_FRONTEND=noninteractive
until [ -c /dev/virtio-ports/agent ]; do sleep 0.2; done
exec 3<>/dev/virtio-ports/agent
echo booted >&3
while read -r -u 3 _; do
    bash -eo pipefail /share/script </dev/null >/share/output 2>/share/errors 3>&-
    echo $? >&3
done
