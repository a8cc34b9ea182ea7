# shellcheck shell=bash
# Gives CI the programs that a shared server works with: Prometheus, HAProxy and `ip`.
# Needs docker.sh. Tests that lack one are skipped, and say so.

# Unpacked, not installed: their packages would start services.
provide_peers() {
    command -v promtool haproxy ip | wc -l | grep -qx 3 && return
    [ "$(id -u)" = 0 ] || return 0
    # shellcheck disable=SC2154
    local peers=$docker_home/peers
    mkdir "$peers"
    apt_install iproute2 liblua5.3-0 libopentracing-c-wrapper0
    (cd "$peers" && apt-get -qq -o APT::Sandbox::User=root download haproxy prometheus)
    for package in "$peers"/*.deb; do dpkg-deb --extract "$package" "$peers"; done
    export PATH=$PATH:$peers/usr/bin:$peers/usr/sbin:/usr/sbin
}

# For the tests of Tab completion.
provide_shells() {
    command -v zsh fish | wc -l | grep -qx 2 && return
    [ "$(id -u)" != 0 ] || apt_install zsh fish
}
