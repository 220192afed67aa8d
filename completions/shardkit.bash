# shellcheck shell=bash
# Made by `./dev reference` from the command line's definitions. Do not edit.

_shardkit_words() {
  mapfile -t COMPREPLY < <(compgen -W "$1" -- "$current")
}

# With no answer from us, this makes bash complete paths itself, with all its quoting.
_shardkit_paths() {
  compopt -o default
}

_shardkit_flags_or_paths() {
  if [[ $current == -* ]]; then _shardkit_words "$1"; else _shardkit_paths; fi
}

_shardkit() {
  local current=$2 previous=$3
  COMPREPLY=()
  # bash splits --flag=value into three words.
  [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}
  if ((COMP_CWORD == 1)); then
    _shardkit_words 'inspect get validate latest list plan diff reshard convert average --help --version'
    return
  fi
  case ${COMP_WORDS[1]} in
    inspect)
      case $previous in
        --include) _shardkit_words '' ;;
        --exclude) _shardkit_words '' ;;
        --rename) _shardkit_words '' ;;
        --flat-params) _shardkit_paths ;;
        --model) _shardkit_paths ;;
        --mapping) _shardkit_paths ;;
        --threads) _shardkit_words '' ;;
        --memory) _shardkit_words '' ;;
        --color) _shardkit_words 'auto always never' ;;
        *) _shardkit_flags_or_paths '-h --help --chunks --files --map --stats --digest --include --exclude --rename --flat-params --model --mapping --threads --memory --json --color -q --quiet -v --verbose' ;;
      esac
      ;;
    get)
      case $previous in
        --slice) _shardkit_words '' ;;
        -o | --output) _shardkit_paths ;;
        --include) _shardkit_words '' ;;
        --exclude) _shardkit_words '' ;;
        --rename) _shardkit_words '' ;;
        --flat-params) _shardkit_paths ;;
        --model) _shardkit_paths ;;
        --mapping) _shardkit_paths ;;
        --threads) _shardkit_words '' ;;
        --memory) _shardkit_words '' ;;
        --color) _shardkit_words 'auto always never' ;;
        *) _shardkit_flags_or_paths '-h --help --slice -o --output --include --exclude --rename --flat-params --model --mapping --threads --memory --json --color -q --quiet -v --verbose' ;;
      esac
      ;;
    validate)
      case $previous in
        --against) _shardkit_paths ;;
        --ignore) _shardkit_words '' ;;
        --junit) _shardkit_paths ;;
        --include) _shardkit_words '' ;;
        --exclude) _shardkit_words '' ;;
        --rename) _shardkit_words '' ;;
        --flat-params) _shardkit_paths ;;
        --model) _shardkit_paths ;;
        --mapping) _shardkit_paths ;;
        --threads) _shardkit_words '' ;;
        --memory) _shardkit_words '' ;;
        --color) _shardkit_words 'auto always never' ;;
        *) _shardkit_flags_or_paths '-h --help --metadata-only --quick --deep --finite --against --allow-partial --strict --ignore --junit --include --exclude --rename --flat-params --model --mapping --threads --memory --json --color -q --quiet -v --verbose' ;;
      esac
      ;;
    latest)
      case $previous in
        --steps) _shardkit_words '' ;;
        --exclude) _shardkit_words '' ;;
        --threads) _shardkit_words '' ;;
        --memory) _shardkit_words '' ;;
        --color) _shardkit_words 'auto always never' ;;
        *) _shardkit_flags_or_paths '-h --help --steps --quick --deep --finite --allow-partial --exclude --threads --memory --json --color -q --quiet -v --verbose' ;;
      esac
      ;;
    list)
      case $previous in
        --steps) _shardkit_words '' ;;
        --exclude) _shardkit_words '' ;;
        --threads) _shardkit_words '' ;;
        --memory) _shardkit_words '' ;;
        --color) _shardkit_words 'auto always never' ;;
        *) _shardkit_flags_or_paths '-h --help --steps --quick --deep --finite --allow-partial --exclude --threads --memory --json --color -q --quiet -v --verbose' ;;
      esac
      ;;
    plan)
      case $previous in
        --rank) _shardkit_words '' ;;
        -o | --output) _shardkit_paths ;;
        --experts) _shardkit_words 'apart together' ;;
        --world-size) _shardkit_words '' ;;
        --shard-dim) _shardkit_words 'largest' ;;
        --mesh) _shardkit_words '' ;;
        --layout) _shardkit_paths ;;
        --like) _shardkit_paths ;;
        --plan) _shardkit_paths ;;
        --dedup) _shardkit_words 'balanced lowest' ;;
        --include) _shardkit_words '' ;;
        --exclude) _shardkit_words '' ;;
        --rename) _shardkit_words '' ;;
        --flat-params) _shardkit_paths ;;
        --model) _shardkit_paths ;;
        --mapping) _shardkit_paths ;;
        --copy) _shardkit_words '' ;;
        --set) _shardkit_words '' ;;
        --dtype) _shardkit_words 'float32 bfloat16 float16 float64' ;;
        --compress) _shardkit_words 'zstd' ;;
        --allow) _shardkit_words '' ;;
        --color) _shardkit_words 'auto always never' ;;
        *) _shardkit_flags_or_paths '-h --help --rank -o --output --keep-format --experts --upgrade-optimizer --world-size --shard-dim --mesh --layout --like --plan --dedup --include --exclude --rename --flat-params --model --mapping --copy --set --dtype --compress --allow --json --color -q --quiet -v --verbose' ;;
      esac
      ;;
    diff)
      case $previous in
        --atol) _shardkit_words '' ;;
        --rtol) _shardkit_words '' ;;
        --top) _shardkit_words '' ;;
        --include) _shardkit_words '' ;;
        --exclude) _shardkit_words '' ;;
        --rename) _shardkit_words '' ;;
        --flat-params) _shardkit_paths ;;
        --model) _shardkit_paths ;;
        --mapping) _shardkit_paths ;;
        --threads) _shardkit_words '' ;;
        --memory) _shardkit_words '' ;;
        --color) _shardkit_words 'auto always never' ;;
        *) _shardkit_flags_or_paths '-h --help --values --metadata-only --allow-partial --atol --rtol --top --include --exclude --rename --flat-params --model --mapping --threads --memory --json --color -q --quiet -v --verbose' ;;
      esac
      ;;
    reshard)
      case $previous in
        --experts) _shardkit_words 'apart together' ;;
        --world-size) _shardkit_words '' ;;
        --shard-dim) _shardkit_words 'largest' ;;
        --mesh) _shardkit_words '' ;;
        --layout) _shardkit_paths ;;
        --like) _shardkit_paths ;;
        --plan) _shardkit_paths ;;
        --dedup) _shardkit_words 'balanced lowest' ;;
        --include) _shardkit_words '' ;;
        --exclude) _shardkit_words '' ;;
        --rename) _shardkit_words '' ;;
        --flat-params) _shardkit_paths ;;
        --model) _shardkit_paths ;;
        --mapping) _shardkit_paths ;;
        --copy) _shardkit_words '' ;;
        --set) _shardkit_words '' ;;
        --dtype) _shardkit_words 'float32 bfloat16 float16 float64' ;;
        --compress) _shardkit_words 'zstd' ;;
        --allow) _shardkit_words '' ;;
        --threads) _shardkit_words '' ;;
        --memory) _shardkit_words '' ;;
        --color) _shardkit_words 'auto always never' ;;
        *) _shardkit_flags_or_paths '-h --help --keep-format --experts --upgrade-optimizer --world-size --shard-dim --mesh --layout --like --plan --dedup --include --exclude --rename --flat-params --model --mapping --copy --set --dtype --compress --allow --dry-run --force --threads --memory --json --color -q --quiet -v --verbose' ;;
      esac
      ;;
    convert)
      case $previous in
        --to) _shardkit_words 'dcp safetensors hf torch megatron torchtitan' ;;
        --max-shard-size) _shardkit_words '' ;;
        --world-size) _shardkit_words '' ;;
        --shard-dim) _shardkit_words 'largest' ;;
        --mesh) _shardkit_words '' ;;
        --layout) _shardkit_paths ;;
        --like) _shardkit_paths ;;
        --plan) _shardkit_paths ;;
        --dedup) _shardkit_words 'balanced lowest' ;;
        --include) _shardkit_words '' ;;
        --exclude) _shardkit_words '' ;;
        --rename) _shardkit_words '' ;;
        --flat-params) _shardkit_paths ;;
        --model) _shardkit_paths ;;
        --mapping) _shardkit_paths ;;
        --copy) _shardkit_words '' ;;
        --set) _shardkit_words '' ;;
        --dtype) _shardkit_words 'float32 bfloat16 float16 float64' ;;
        --compress) _shardkit_words 'zstd' ;;
        --allow) _shardkit_words '' ;;
        --threads) _shardkit_words '' ;;
        --memory) _shardkit_words '' ;;
        --color) _shardkit_words 'auto always never' ;;
        *) _shardkit_flags_or_paths '-h --help --to --max-shard-size --world-size --shard-dim --mesh --layout --like --plan --dedup --include --exclude --rename --flat-params --model --mapping --copy --set --dtype --compress --allow --dry-run --force --threads --memory --json --color -q --quiet -v --verbose' ;;
      esac
      ;;
    average)
      case $previous in
        -o | --output) _shardkit_paths ;;
        --weights) _shardkit_words '' ;;
        --to) _shardkit_words 'dcp safetensors hf torch megatron torchtitan' ;;
        --max-shard-size) _shardkit_words '' ;;
        --world-size) _shardkit_words '' ;;
        --shard-dim) _shardkit_words 'largest' ;;
        --mesh) _shardkit_words '' ;;
        --layout) _shardkit_paths ;;
        --like) _shardkit_paths ;;
        --plan) _shardkit_paths ;;
        --dedup) _shardkit_words 'balanced lowest' ;;
        --include) _shardkit_words '' ;;
        --exclude) _shardkit_words '' ;;
        --rename) _shardkit_words '' ;;
        --flat-params) _shardkit_paths ;;
        --model) _shardkit_paths ;;
        --mapping) _shardkit_paths ;;
        --copy) _shardkit_words '' ;;
        --set) _shardkit_words '' ;;
        --dtype) _shardkit_words 'float32 bfloat16 float16 float64' ;;
        --compress) _shardkit_words 'zstd' ;;
        --allow) _shardkit_words '' ;;
        --threads) _shardkit_words '' ;;
        --memory) _shardkit_words '' ;;
        --color) _shardkit_words 'auto always never' ;;
        *) _shardkit_flags_or_paths '-h --help -o --output --weights --to --max-shard-size --world-size --shard-dim --mesh --layout --like --plan --dedup --include --exclude --rename --flat-params --model --mapping --copy --set --dtype --compress --allow --dry-run --force --threads --memory --json --color -q --quiet -v --verbose' ;;
      esac
      ;;
  esac
}

complete -F _shardkit shardkit
