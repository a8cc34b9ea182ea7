# shellcheck shell=bash
# Read, through BASH_ENV, by each build step of the GPU images.

export DEBIAN_FRONTEND=noninteractive
export UV_CACHE_DIR=/var/cache/uv UV_LINK_MODE=copy UV_HTTP_TIMEOUT=500 UV_COMPILE_BYTECODE=1
export CCACHE_DIR=/var/cache/ccache CCACHE_MAXSIZE=20G CCACHE_COMPILERCHECK=content

# Behind a proxy that signs its own certificates, pass --secret id=ca,src=BUNDLE.
if [ -s /run/secrets/ca ]; then
    export {SSL_CERT_FILE,PIP_CERT,CURL_CA_BUNDLE,REQUESTS_CA_BUNDLE,GIT_SSL_CAINFO}=/run/secrets/ca
fi

apt_install() {
    apt-get update && apt-get install --yes --no-install-recommends "$@" && rm -rf /var/lib/apt/lists/*
}

install_uv() {
    python3 -m pip install --no-cache-dir --break-system-packages --target /opt/uv "$UV_PACKAGE"
}

pip_install() {
    /opt/uv/bin/uv pip install --python "$(command -v python3)" --break-system-packages "$@"
}

# Installs the very files that these lock files name, and nothing else.
pip_install_locked() {
    pip_install --no-deps --require-hashes "${@/#/--requirements=}"
}

# Whatever needs torch would otherwise bring NVIDIA's.
pip_install_but_torch() {
    pip_install --excludes <(printf 'torch\ntriton\n') "$@"
}

# Marks a step that needs a vendor's packages or compiler. A stand-in base has neither.
vendor() {
    if [ -n "${STAND_IN:-}" ]; then echo "stand-in: skipping $1"; else "$@"; fi
}

# As many compilers as there are cores, and as memory allows at $1 GiB each.
jobs_for() {
    local kib limit jobs
    kib=$(awk '/^MemAvailable/ {print $2}' /proc/meminfo)
    limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null)
    if [[ $limit =~ ^[0-9]+$ ]] && ((limit / 1024 < kib)); then kib=$((limit / 1024)); fi
    jobs=$((kib / ($1 << 20)))
    echo "${JOBS:-$((jobs < 1 ? 1 : jobs > $(nproc) ? $(nproc) : jobs))}"
}

# Builds the pinned source for the device $1, and leaves the wheel and its patch in /wheels.
build_vllm() {
    local device=$1
    if [ -n "${STAND_IN:-}" ] && [ "$device" != xpu ]; then device=empty; fi # No kernels.
    mkdir -p /vllm /wheels && cd /vllm &&
        tar -xzf /inputs/vllm.tar.gz --strip-components=1 --no-same-owner &&
        git apply --whitespace=nowarn /inputs/native.patch &&
        VLLM_TARGET_DEVICE=$device VLLM_VERSION_OVERRIDE=$VLLM_VERSION CMAKE_BUILD_TYPE=Release \
            python3 setup.py --quiet bdist_wheel --dist-dir=/wheels --py-limited-api=cp38 &&
        cp /inputs/native.patch /wheels/ && cd / && rm -rf /vllm
}

# Compiles our CPU kernels into /cpu-kernels, against the image's torch. This runs in a stage of
# its own, so what it installs is not shipped.
build_cpu_kernels() {
    command -v g++ >/dev/null || apt_install g++ || return
    PYTHONPATH=/inputs/src${PYTHONPATH:+:$PYTHONPATH} \
        python3 -P -m anycard.build.packed /cpu-kernels g++ "$(jobs_for 1)"
}

install_wheels() {
    pip_install --no-deps --no-cache /wheels/*.whl && cp /wheels/native.patch /opt/anycard/
}

# Sticky and open, as /tmp is, so that a container may run as whoever owns the host's models.
# NVIDIA's bases hold a newer driver library for data-centre cards. The container toolkit would
# load it on a GeForce too, where it fails with error 804.
install_anycard() {
    rm -rf /usr/local/cuda*/compat* &&
        useradd --uid 10001 --home-dir /cache --no-create-home anycard &&
        install --directory --mode 1777 /models /cache &&
        PYTHONPATH=/opt/anycard/src python3 -P -m anycard.build.images.install &&
        chmod -R a+rX /opt/anycard
}
