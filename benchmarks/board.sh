#!/usr/bin/env bash
# After `make board`, on Debian 12: install dist/board offline into Debian's arm64 Python under
# qemu-user, and check the golden vectors there. It changes nothing outside a temporary folder.
set -euo pipefail
wheels=$(realpath "$(dirname "$0")/../dist/board")
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
cd "$root"

mkdir -p lists/partial cache/archives/partial && touch status
apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State::Lists="$root/lists" -o Dir::State::status="$root/status" \
        -o Dir::Cache="$root/cache" "$@"
}
apt update
apt install -y --download-only --no-install-recommends python3.11 python3-pip-whl libstdc++6
for package in cache/archives/*.deb; do dpkg-deb -x "$package" .; done

# The CPU of a Raspberry Pi 4. onnxruntime crashes if it reads this machine's cpuinfo instead.
mkdir -p proc
for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %d\nFeatures\t: fp asimd crc32 cpuid\nCPU implementer\t: 0x41\n' "$core"
    printf 'CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd08\nCPU revision\t: 3\n\n'
done >proc/cpuinfo
python() { qemu-aarch64 -cpu cortex-a72 -L "$root" -E PYTHONPATH="$root/site" usr/bin/python3.11 "$@"; }
pip=$(echo usr/share/python-wheels/pip-*.whl)/pip
python "$pip" install -q --no-index --no-compile --find-links "$wheels" --target site clipdiet
python -X faulthandler - <<'PYTHON'
import platform
from clipdiet.devices.golden import check_golden
from clipdiet.runtime import Index, Model, kernel_name

model = Model.load()
vectors = model.encode_texts(["a cat", "a red bus"])
with Index.create("index", model.codebook) as index:
    index.add([1, 2], vectors)
    assert index.search(vectors, 1)[1].ravel().tolist() == [1, 2]
print(platform.machine(), kernel_name(), golden := check_golden(model))
assert golden.ok and kernel_name() == "neon"
PYTHON
