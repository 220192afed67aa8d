# shellcheck shell=bash
# Part of ./dev: installs what its commands need, through apt or from conda-forge.

APT_BUILD=(g++ cmake ninja-build pkgconf libcli11-dev nlohmann-json3-dev libzstd-dev
  libdeflate-dev zlib1g-dev libfmt-dev libssl-dev libcurl4-openssl-dev libpugixml-dev
  libpcre2-dev libyaml-dev libopenmpi-dev doctest-dev librapidcheck-dev libfuse3-dev)
APT_TEST=(ca-certificates python3-venv openmpi-bin mandoc zsh fish)
# The old sysroot lets the programs run on hosts as old as RHEL 8.
CONDA_TOOLCHAIN=(gcc gxx "sysroot_linux-$(uname -m | sed s/x86_//)=2.28" cmake ninja pkg-config cli11
  nlohmann_json zstd libdeflate zlib fmt openssl libcurl pugixml pcre2 yaml openmpi doctest
  rapidcheck zsh fish)
PYTHON_PACKAGES=(pytest pytest-xdist numpy safetensors zstandard boto3)
TORCH_VERSION=2.14.1
ENVIRONMENTS=${XDG_CACHE_HOME:-$HOME/.cache}/shardkit
CONDA=$(type -P micromamba mamba conda | head -n 1) || true

say() { printf '\n== %s\n' "$*" >&2; }

give_up() {
  say "$@"
  exit 2
}

is_release() { grep -qsxE "VERSION_CODENAME=($1)" /etc/os-release; } # CODENAME|...

missing_packages() {
  local package
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *' installed' ]] || echo "$package"
  done
}

# Trying sudo to find out would leave a failed attempt in the host's log.
may_be_root() { ((EUID == 0)) || id -nG | grep -qwE 'sudo|admin|adm'; }

# Prints where the compiler and the libraries come from: apt, conda or system.
choose_tools() {
  if is_release 'bookworm|trixie|noble' &&
    { may_be_root || [[ -z $(missing_packages "${APT_BUILD[@]}" "${APT_TEST[@]}") ]]; }; then
    echo apt
  elif [[ -z $CONDA && -z $(missing_packages "${APT_BUILD[@]}") ]]; then
    echo system
  else
    echo conda
  fi
}
TOOLS=${SHARDKIT_TOOLS:-$(choose_tools)}

need_packages() {
  local missing as_root=()
  [[ $TOOLS == apt ]] || return 0
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || as_root=(sudo)
  say "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# These two print the environment's folder. One that was left half made, or that was made with
# other packages, is made again.
conda_environment() { # NAME PACKAGE...
  local folder=$ENVIRONMENTS/$1
  if ! grep -qsxF -- "${*:2}" "$folder/.ready"; then
    [[ -n $CONDA ]] ||
      give_up "This needs micromamba, mamba or conda on PATH, to install: ${*:2}. See docs/install.md."
    say "Installing in $folder from conda-forge: ${*:2}"
    rm -rf "$folder"
    "$CONDA" create -q -y -p "$folder" --override-channels -c conda-forge "${@:2}" >&2 || return
    echo "${*:2}" >"$folder/.ready"
  fi
  echo "$folder"
}

pip_environment() { # NAME PACKAGE...
  local folder=$ENVIRONMENTS/$1
  if ! grep -qsxF -- "${*:2}" "$folder/.ready"; then
    say "Installing in $folder with pip: ${*:2}"
    python3 -m venv --clear "$folder" || return
    "$folder/bin/python3" -m pip install -q "${@:2}" >&2 || return
    echo "${*:2}" >"$folder/.ready"
  fi
  echo "$folder"
}

need_compiler() {
  local folder
  case $TOOLS in
    apt) need_packages "${APT_BUILD[@]}" ;;
    conda)
      folder=$(conda_environment toolchain "${CONDA_TOOLCHAIN[@]}")
      export PATH=$folder/bin:$PATH CMAKE_PREFIX_PATH=$folder CC=$folder/bin/gcc CXX=$folder/bin/g++
      ;;
    system) ;;
    *) give_up "SHARDKIT_TOOLS is '$TOOLS'. It can be apt, conda or system." ;;
  esac
}

# Sets PYTHON to one with PyTorch and the test tools.
need_python() {
  local folder
  need_packages "${APT_TEST[@]}"
  if [[ -n ${SHARDKIT_PYTHON:-} ]]; then
    PYTHON=$SHARDKIT_PYTHON
    return
  elif [[ -n $CONDA ]]; then
    folder=$(conda_environment "torch-$TORCH_VERSION" "pytorch-cpu=$TORCH_VERSION" pip "${PYTHON_PACKAGES[@]}")
  else
    folder=$(pip_environment "pip-torch-$TORCH_VERSION" "torch==$TORCH_VERSION" "${PYTHON_PACKAGES[@]}")
  fi
  PYTHON=$folder/bin/python3
}

need_s3_server() {
  if [[ -n $CONDA ]]; then
    SHARDKIT_MINIO=$(conda_environment minio minio-server)/bin/minio
    export SHARDKIT_MINIO
  else
    say "Without conda-forge there is no MinIO; the S3 tests use moto"
    SHARDKIT_MOTO=$(pip_environment moto 'moto[s3]' flask flask-cors)/bin/moto_server
    export SHARDKIT_MOTO
  fi
}

# Adds packages to PYTHON. Asking for the PyTorch that is there keeps pip from replacing it.
need_python_packages() { # [--no-deps] PACKAGE...
  local torch_version
  torch_version=$("$PYTHON" -c 'from importlib.metadata import version; print(version("torch"))')
  say "Installing with pip, where missing: $*"
  DS_ACCELERATOR=cpu "$PYTHON" -m pip install -q "torch==$torch_version" "$@"
}
