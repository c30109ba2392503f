#!/bin/bash
# Install the tools that the tests of `run` and `watch` use. Run as root; safe to run again.
# Nothing is started here: the tests run their own servers, on loopback or inside network namespaces.
set -euo pipefail

packages=(iproute2 openssh-client openssh-server pdsh openmpi-bin munge slurmctld slurmd slurm-client)
packages+=(prometheus prometheus-node-exporter)

missing=()
for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done

if ((${#missing[@]})); then
    # Debian starts a server as it installs it, on every address, unless this policy forbids that.
    policy=/usr/sbin/policy-rc.d
    if ! grep -qsx 'exit 101' "$policy"; then
        [[ ! -e $policy ]] || mv "$policy" "$policy.kept"
        trap 'rm -f "$policy"; [[ ! -e $policy.kept ]] || mv "$policy.kept" "$policy"' EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod +x "$policy"
    fi
    export DEBIAN_FRONTEND=noninteractive
    apt-get -qq -o DPkg::Lock::Timeout=300 update
    apt-get -qq -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${missing[@]}" >/dev/null
fi

echo "launchers: ${packages[*]} are installed"
