# shellcheck shell=bash
# Part of ./dev: makes the program that needs only glibc 2.28, and the wheel and tarball that carry it.
#
# conda-forge has a compiler for that glibc, but few static libraries. Debian has those, with its
# security fixes. Its libcurl.a needs Kerberos, which cannot be linked statically, so curl is built
# from Debian's source, for HTTP alone.

PORTABLE=$PWD/build/portable
PORTABLE_TAG=manylinux_2_28_x86_64
STATIC_PACKAGES=(libzstd-dev libdeflate-dev zlib1g-dev libssl-dev libpugixml-dev libpcre2-dev
  libyaml-dev)

use_portable_compiler() {
  local folder
  folder=$(conda_environment portable gcc_impl_linux-64=15 gxx_impl_linux-64=15 sysroot_linux-64=2.28 \
    cli11 nlohmann_json fmt)
  export CC=$folder/bin/x86_64-conda-linux-gnu-gcc CXX=$folder/bin/x86_64-conda-linux-gnu-g++
  export CMAKE_PREFIX_PATH=$PORTABLE/usr:$folder
  # The compiler's own specs would put the path of its environment into the program.
  "$CXX" -dumpspecs >"$PORTABLE/specs"
  export LDFLAGS=-specs=$PORTABLE/specs
  export PKG_CONFIG_SYSROOT_DIR=$PORTABLE PKG_CONFIG_LIBDIR=$PORTABLE/usr/lib/pkgconfig
}

# Fetches from the mirrors that apt is set up with, and changes nothing of apt's own state.
fetch_from_debian() (
  mkdir -p "$PORTABLE/apt/lists/partial"
  cd "$PORTABLE/apt" || exit
  # shellcheck disable=SC2016 # apt fills in the fields.
  apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' |
    grep ' bookworm[a-z-]* main$' | sort -u | sed 's/.*/deb &\ndeb-src &/' >sources.list
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" download "${STATIC_PACKAGES[@]}"
  "${apt[@]}" source --download-only curl
)

unpack_libraries() {
  local package
  for package in "$PORTABLE"/apt/*.deb; do dpkg-deb -x "$package" "$PORTABLE"; done
  # conda-forge's compiler does not know Debian's folders for each architecture.
  cp -a "$PORTABLE"/usr/lib/x86_64-linux-gnu/{*.a,pkgconfig} "$PORTABLE/usr/lib"
  cp -a "$PORTABLE"/usr/include/x86_64-linux-gnu/. "$PORTABLE/usr/include"
  find "$PORTABLE/usr" -xtype l -delete
  rm -r "$PORTABLE/usr/lib/x86_64-linux-gnu/cmake"
  dpkg-source -q -x "$PORTABLE"/apt/curl_*.dsc "$PORTABLE/curl" 2>/dev/null
}

# It is given no certificates of its own, so shardkit looks for the system's when it runs.
build_curl() {
  cmake -S "$PORTABLE/curl" -B "$PORTABLE/curl/build" -G Ninja --log-level=ERROR -Wno-dev \
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$PORTABLE/usr" -DCMAKE_INSTALL_LIBDIR=lib \
    -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DBUILD_SHARED_LIBS=OFF -DBUILD_CURL_EXE=OFF \
    -DBUILD_TESTING=OFF -DPICKY_COMPILER=OFF -DHTTP_ONLY=ON -DCURL_ZLIB=OFF -DUSE_LIBIDN2=OFF \
    -DCURL_USE_LIBSSH2=OFF -DCURL_USE_LIBPSL=OFF -DCURL_DISABLE_NTLM=ON \
    -DOPENSSL_USE_STATIC_LIBS=ON -DCURL_DISABLE_OPENSSL_AUTO_LOAD_CONFIG=ON \
    -DCURL_CA_BUNDLE=none -DCURL_CA_PATH=none "-DCMAKE_C_FLAGS=-ffile-prefix-map=$PORTABLE/=" >/dev/null
  ninja -C "$PORTABLE/curl/build" -j "$JOBS" install >/dev/null
}

# The program holds these libraries, and their licences ask that the notices go with it.
gather_notices() {
  local package
  mkdir "$PORTABLE/notices"
  for package in "${STATIC_PACKAGES[@]}" libcli11-dev nlohmann-json3-dev libfmt-dev; do
    cp "/usr/share/doc/$package/copyright" "$PORTABLE/notices/${package%-dev}"
  done
  cp "$PORTABLE/curl/COPYING" "$PORTABLE/notices/curl"
  cp /usr/share/common-licenses/Apache-2.0 "$PORTABLE/notices"
}

make_wheel() { # FOLDER
  local tools
  tools=$(pip_environment packaging 'pip>=23.1')/bin
  "$tools/python3" -m pip wheel -q --no-deps -w "$PORTABLE" . -C "build-dir=$PORTABLE/shardkit" \
    -C cmake.define.SHARDKIT_PORTABLE=ON -C "cmake.define.SHARDKIT_NOTICES=$PORTABLE/notices" \
    -C "wheel.tags=py3-none-$PORTABLE_TAG"
  cp "$PORTABLE"/shardkit-*.whl "$1"
}

# The tarball is the wheel's files, laid out as an installer would.
make_tarball() { # FOLDER
  local data name
  unzip -q "$PORTABLE"/shardkit-*.whl -d "$PORTABLE/wheel"
  data=$(echo "$PORTABLE"/wheel/shardkit-*.data)
  name=$(basename "$data" .data)-linux-x86_64
  mv "$data/data" "$PORTABLE/$name"
  mv "$data/scripts" "$PORTABLE/$name/bin"
  tar -C "$PORTABLE" --owner=0 --group=0 -czf "$1/$name.tar.gz" "$name"
}

make_portable_packages() ( # FOLDER
  say "Building the portable program"
  rm -rf "$PORTABLE"
  fetch_from_debian
  unpack_libraries
  use_portable_compiler
  build_curl
  gather_notices
  make_wheel "$1"
  make_tarball "$1"
)
