# Shell functions that install the programs of the deploy and container suites under build/deploy.
# Source this file in the repository's root, with `suite` set to the make target's name.
tools=$PWD/build/deploy
PATH=$tools/bin:$tools/debian/usr/bin:$tools/debian/usr/sbin:$PATH:/usr/sbin:/sbin

fail() {
    echo "make $suite needs $*" >&2
    exit 1
}

have() {
    for program; do command -v "$program" >/dev/null || return; done
}

# Runs a command, unless it has succeeded with these arguments. The first two words name the record.
once() {
    local record=$tools/.$1-$2
    [ "$*" = "$(cat "$record" 2>/dev/null)" ] || { rm -f "$record" && "$@" && echo "$*" >"$record"; }
}

conda_forge() {
    local verb=create
    [ ! -d "$tools/conda-meta" ] || verb=install
    micromamba $verb --yes --quiet --prefix "$tools" --override-channels --channel conda-forge "$@"
}

# Only unpacks Debian's packages, since installing them would start their servers.
debian() (
    download() { apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$@"; }
    cd "$(mktemp -d)" && trap 'rm -r "$PWD"' EXIT &&
        { download "$@" || { apt-get -qq update && download "$@"; }; } &&
        for package in *.deb; do dpkg-deb --extract "$package" "$tools/debian" || exit; done
)

have curl git ip || fail "curl, git and iproute2"
once conda_forge docker-compose=5.5 etcd kubernetes-{client,server}=1.34 kubernetes-helm=4.2 kustomize ||
    fail "micromamba, to install Compose, Helm and Kubernetes"
# conda-forge's Prometheus has no promtool.
once debian prometheus || fail "Debian's package of Prometheus"
