#!/usr/bin/env bash
# Boots Debian under qemu, with a wheel of this checkout, and runs systemd-guest.sh in it.
# The guest has no network, and the host's own systemd is never touched.
#
#   sudo scripts/check-systemd.sh [CACHE]      CACHE keeps the base system for the next run
#
# It needs root on Debian for amd64, and: apt-get install debootstrap qemu-system-x86 e2fsprogs git python3-venv
# Use a quiet machine: one check needs tasks that end within 0.1 s, even under emulation.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
cache=$(realpath -m "${1:-$work/cache}")
root=$work/root

quietly() {
    "$@" >"$work/log" 2>&1 || { tail -n 20 "$work/log" >&2; echo "failed: $*" >&2; exit 1; }
}

build_base() {
    local suite mirror kernel
    suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $suite" | sed -n 1p)
    [[ $mirror ]] || { echo "apt knows no mirror of Debian $suite; run 'apt-get update'" >&2; exit 1; }
    quietly debootstrap --variant=minbase \
        --include=systemd,systemd-sysv,libpam-systemd,dbus,udev,python3-venv,procps "$suite" "$work/base" "$mirror"
    rm "$work"/base/var/cache/apt/archives/*.deb
    # This kernel has NVMe and ext4 built in, so it needs no initrd.
    kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')
    quietly env -C "$work" apt-get download "$kernel"
    dpkg-deb -x "$work/$kernel"_*.deb "$work/kernel"
    quietly chroot "$work/base" /usr/bin/python3 -m venv /opt/ptaskd
    mkdir -p "$cache"
    mv "$work/base" "$cache/base"
    mv "$work"/kernel/boot/vmlinuz-* "$cache/vmlinuz"
}

install_wheel() {
    quietly /usr/bin/python3 -m venv "$work/venv"
    quietly "$work/venv/bin/pip" wheel --wheel-dir "$root/wheels" "$checkout"
    quietly chroot "$root" env -i /opt/ptaskd/bin/pip install --no-index --find-links /wheels ptaskd
    ln -s /opt/ptaskd/bin/ptaskd "$root/usr/local/bin/ptaskd"
}

install_first_release() {
    mkdir "$work/first-release"
    git -C "$checkout" archive 24094c0 | tar -x -C "$work/first-release"
    quietly "$work/venv/bin/pip" install --target "$root/first-release" "$work/first-release"
}

install_checks() {
    install "$checkout/scripts/systemd-guest.sh" "$root/checks"
    echo guest >"$root/etc/hostname"
    cat >"$root/etc/systemd/system/checks.service" <<-'UNIT'
	[Unit]
	Requires=multi-user.target
	After=multi-user.target
	SuccessAction=poweroff-force
	FailureAction=poweroff-force
	[Service]
	Type=oneshot
	ExecStart=/checks
	StandardOutput=file:/dev/ttyS0
	UNIT
}

boot() {
    quietly mke2fs -t ext4 -d "$root" "$work/disk" 2G
    timeout --foreground 60m qemu-system-x86_64 -accel tcg -m 768 -nic none -display none -serial stdio -no-reboot \
        -drive "file=$work/disk,format=raw,if=none,id=disk,cache=unsafe" -device nvme,drive=disk,serial=disk \
        -kernel "$cache/vmlinuz" -append 'root=/dev/nvme0n1 rw panic=-1 systemd.unit=checks.service' </dev/null
}

[[ -e $cache/vmlinuz ]] || build_base
cp -a "$cache/base" "$root"
install_wheel
install_first_release
install_checks
boot | sed -u 's/\r$//' | tee "$work/output"
grep -qx 'all [0-9]* checks passed' "$work/output"
