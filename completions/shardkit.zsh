#compdef shardkit
# Made by `./dev reference` from the command line's definitions. Do not edit.

if (( CURRENT == 2 )); then
  local -a subcommands=(
    'inspect:Show what a step, a checkpoint or a plan file holds'
    'get:Print a tensor, a slice of one, or another value'
    'validate:Check that a step, a checkpoint or a plan file is sound'
    'latest:Print the newest step of a run that the job can resume from'
    'list:Show each step of a run, with its verdict'
    'plan:Show what each rank would write and read in a layout'
    'diff:Compare two steps, checkpoints, plans or saved digests'
    'reshard:Write a checkpoint for another number of ranks, or another layout'
    'convert:Write a checkpoint in another format'
    'average:Write the mean of several steps'
    '--help:Print the help'
    '--version:Print the version'
  )
  _describe command subcommands
  return
fi

shift words
(( CURRENT-- ))
case $words[1] in
  inspect)
    _arguments \
      ':CKPT:_files' \
      '-h[Print this help]' \
      '--help[Print this help]' \
      '--chunks[List every chunk, with its rank, file and bytes]' \
      '--files[List the data files]' \
      '--map[Draw which rank holds which region, with gaps and overlaps]' \
      '--stats[Give min, max, mean, standard deviation, norm, and counts of NaN, Inf and zeros]' \
      '--digest[Give each tensor'\''s SHA-256, which no layout or format changes; with --json, those of every part and file, for diff]' \
      '*--include=[Use only the keys that match; * crosses dots]:GLOB: ' \
      '*--exclude=[Leave out the keys that match]:GLOB: ' \
      '*--rename=[Replace each match in the keys, after choosing them; $1 is a group]:REGEX=TEXT: ' \
      '--flat-params=[The names and shapes inside FSDP1'\''s flat parameters]:FILE:_files' \
      '--model=[See only the weights, as the transformers model in this folder or config has them, with LoRA merged; a step'\''s own config and tokenizer win over a folder'\''s]:CKPT:_files' \
      '--mapping=[Rules for a model in place of the built-in ones; see shardkit-mapping(5)]:FILE:_files' \
      '--threads=[Use at most N threads]:N: ' \
      '--memory=[The bound on data buffers; most jobs use far less]:SIZE: ' \
      '--json[Print one JSON document]' \
      '--color=[When to use colour]:auto|always|never:(auto always never)' \
      '-q[Print only results and errors]' \
      '--quiet[Print only results and errors]' \
      '-v[Say more, and abbreviate less]' \
      '--verbose[Say more, and abbreviate less]'
    ;;
  get)
    _arguments \
      ':CKPT:_files' \
      ':KEY: ' \
      '-h[Print this help]' \
      '--help[Print this help]' \
      '--slice=[As in Python, without steps\: 0\:2,\:,-1]:SLICE: ' \
      '-o+[Write a .npy file; the small floats that NumPy lacks become float32]:FILE:_files' \
      '--output=[Write a .npy file; the small floats that NumPy lacks become float32]:FILE:_files' \
      '*--include=[Use only the keys that match; * crosses dots]:GLOB: ' \
      '*--exclude=[Leave out the keys that match]:GLOB: ' \
      '*--rename=[Replace each match in the keys, after choosing them; $1 is a group]:REGEX=TEXT: ' \
      '--flat-params=[The names and shapes inside FSDP1'\''s flat parameters]:FILE:_files' \
      '--model=[See only the weights, as the transformers model in this folder or config has them, with LoRA merged; a step'\''s own config and tokenizer win over a folder'\''s]:CKPT:_files' \
      '--mapping=[Rules for a model in place of the built-in ones; see shardkit-mapping(5)]:FILE:_files' \
      '--threads=[Use at most N threads]:N: ' \
      '--memory=[The bound on data buffers; most jobs use far less]:SIZE: ' \
      '--json[Print one JSON document]' \
      '--color=[When to use colour]:auto|always|never:(auto always never)' \
      '-q[Print only results and errors]' \
      '--quiet[Print only results and errors]' \
      '-v[Say more, and abbreviate less]' \
      '--verbose[Say more, and abbreviate less]'
    ;;
  validate)
    _arguments \
      ':CKPT:_files' \
      '-h[Print this help]' \
      '--help[Print this help]' \
      '--metadata-only[Read only the index and the sizes of the files]' \
      '--quick[Read the index and each record'\''s header, but no data]' \
      '--deep[Read every byte, which is the default]' \
      '--finite[Also look for NaN, Inf and stray zeros]' \
      '--against=[Also check that it would load where this step or checkpoint loads]:CKPT:_files' \
      '--allow-partial[With --against\: a missing key or part is only a warning]' \
      '--strict[Exit 1 on a warning too]' \
      '*--ignore=[Leave out the warnings of this code; errors stay]:CODE: ' \
      '--junit=[Also write a JUnit XML report]:FILE:_files' \
      '*--include=[Use only the keys that match; * crosses dots]:GLOB: ' \
      '*--exclude=[Leave out the keys that match]:GLOB: ' \
      '*--rename=[Replace each match in the keys, after choosing them; $1 is a group]:REGEX=TEXT: ' \
      '--flat-params=[The names and shapes inside FSDP1'\''s flat parameters]:FILE:_files' \
      '--model=[See only the weights, as the transformers model in this folder or config has them, with LoRA merged; a step'\''s own config and tokenizer win over a folder'\''s]:CKPT:_files' \
      '--mapping=[Rules for a model in place of the built-in ones; see shardkit-mapping(5)]:FILE:_files' \
      '--threads=[Use at most N threads]:N: ' \
      '--memory=[The bound on data buffers; most jobs use far less]:SIZE: ' \
      '--json[Print one JSON document]' \
      '--color=[When to use colour]:auto|always|never:(auto always never)' \
      '-q[Print only results and errors]' \
      '--quiet[Print only results and errors]' \
      '-v[Say more, and abbreviate less]' \
      '--verbose[Say more, and abbreviate less]'
    ;;
  latest)
    _arguments \
      ':RUN_DIR:_files' \
      '-h[Print this help]' \
      '--help[Print this help]' \
      '--steps=[Only the entries whose names match can be steps]:GLOB: ' \
      '--quick[Read only indexes and record headers; the default of `list`]' \
      '--deep[Read every byte of a step; the default of `latest`]' \
      '--finite[As --deep, and accept no NaN or Inf]' \
      '--allow-partial[Accept a step that lacks some of what the earlier ones have]' \
      '*--exclude=[Leave out the keys that match, such as a tensor that starts at inf]:GLOB: ' \
      '--threads=[Use at most N threads]:N: ' \
      '--memory=[The bound on data buffers; most jobs use far less]:SIZE: ' \
      '--json[Print one JSON document]' \
      '--color=[When to use colour]:auto|always|never:(auto always never)' \
      '-q[Print only results and errors]' \
      '--quiet[Print only results and errors]' \
      '-v[Say more, and abbreviate less]' \
      '--verbose[Say more, and abbreviate less]'
    ;;
  list)
    _arguments \
      ':RUN_DIR:_files' \
      '-h[Print this help]' \
      '--help[Print this help]' \
      '--steps=[Only the entries whose names match can be steps]:GLOB: ' \
      '--quick[Read only indexes and record headers; the default of `list`]' \
      '--deep[Read every byte of a step; the default of `latest`]' \
      '--finite[As --deep, and accept no NaN or Inf]' \
      '--allow-partial[Accept a step that lacks some of what the earlier ones have]' \
      '*--exclude=[Leave out the keys that match, such as a tensor that starts at inf]:GLOB: ' \
      '--threads=[Use at most N threads]:N: ' \
      '--memory=[The bound on data buffers; most jobs use far less]:SIZE: ' \
      '--json[Print one JSON document]' \
      '--color=[When to use colour]:auto|always|never:(auto always never)' \
      '-q[Print only results and errors]' \
      '--quiet[Print only results and errors]' \
      '-v[Say more, and abbreviate less]' \
      '--verbose[Say more, and abbreviate less]'
    ;;
  plan)
    _arguments \
      ':CKPT:_files' \
      '-h[Print this help]' \
      '--help[Print this help]' \
      '--rank=[List this rank'\''s write and read items]:R: ' \
      '-o+[Write the plan as JSON, for --plan, diff and validate]:FILE:_files' \
      '--output=[Write the plan as JSON, for --plan, diff and validate]:FILE:_files' \
      '--keep-format[Copy weights that have no ranks; without it, they may become DCP]' \
      '--experts=[Whether the new job has a second optimizer for its experts, as under EP]:apart|together:(apart together)' \
      '--upgrade-optimizer[Write an optimizer that only older frameworks load in today'\''s form]' \
      '--world-size=[Split over N ranks, each tensor on the dim that it is split on now]:N: ' \
      '--shard-dim=[With --world-size\: split every tensor on this dim]:D|largest:(largest)' \
      '--mesh=[The new job'\''s mesh, outermost axis first]:NAME=N,...: ' \
      '--layout=[A mesh and placement rules; see shardkit-layout(5)]:FILE:_files' \
      '--like=[Take the boxes and owners of another checkpoint]:CKPT:_files' \
      '--plan=[A plan that `shardkit plan -o` wrote]:FILE:_files' \
      '--dedup=[Which rank writes an item that several hold]:balanced|lowest:(balanced lowest)' \
      '*--include=[Use only the keys that match; * crosses dots]:GLOB: ' \
      '*--exclude=[Leave out the keys that match]:GLOB: ' \
      '*--rename=[Replace each match in the keys, after choosing them; $1 is a group]:REGEX=TEXT: ' \
      '--flat-params=[The names and shapes inside FSDP1'\''s flat parameters]:FILE:_files' \
      '--model=[See only the weights, as the transformers model in this folder or config has them, with LoRA merged; a step'\''s own config and tokenizer win over a folder'\''s]:CKPT:_files' \
      '--mapping=[Rules for a model in place of the built-in ones; see shardkit-mapping(5)]:FILE:_files' \
      '*--copy=[Add a key with the value of another, before --rename]:KEY=NEW_KEY: ' \
      '*--set=[Give objects or scalar tensors a new value, of the type that they have]:GLOB=JSON: ' \
      '--dtype=[Cast the weights; optimizer state, scales and what a model keeps in float32 are spared]:float32|bfloat16|float16|float64:(float32 bfloat16 float16 float64)' \
      '--compress=[Compress DCP records, at level 1 unless told; loading them needs PyTorch 2.7]:zstd[\:LEVEL]:(zstd)' \
      '*--allow=[Accept one kind of loss, by the code that a refusal names]:CODE: ' \
      '--json[Print one JSON document]' \
      '--color=[When to use colour]:auto|always|never:(auto always never)' \
      '-q[Print only results and errors]' \
      '--quiet[Print only results and errors]' \
      '-v[Say more, and abbreviate less]' \
      '--verbose[Say more, and abbreviate less]'
    ;;
  diff)
    _arguments \
      ':A:_files' \
      ':B:_files' \
      '-h[Print this help]' \
      '--help[Print this help]' \
      '--values[Compare only the values, whatever the layouts]' \
      '--metadata-only[Compare only the layouts, from the indexes alone]' \
      '--allow-partial[Only warn of parts and files that one side lacks, or has no digests of]' \
      '--atol=[Allow |a - b| up to X + rtol * |b|, also across dtypes]:X: ' \
      '--rtol=[Allow |a - b| up to atol + X * |b|, also across dtypes]:X: ' \
      '--top=[Show only the N largest changes by |b - a| / |a|, NaN and Inf first]:N: ' \
      '*--include=[Use only the keys that match; * crosses dots]:GLOB: ' \
      '*--exclude=[Leave out the keys that match]:GLOB: ' \
      '*--rename=[Replace each match in the keys, after choosing them; $1 is a group]:REGEX=TEXT: ' \
      '--flat-params=[The names and shapes inside FSDP1'\''s flat parameters]:FILE:_files' \
      '--model=[See only the weights, as the transformers model in this folder or config has them, with LoRA merged; a step'\''s own config and tokenizer win over a folder'\''s]:CKPT:_files' \
      '--mapping=[Rules for a model in place of the built-in ones; see shardkit-mapping(5)]:FILE:_files' \
      '--threads=[Use at most N threads]:N: ' \
      '--memory=[The bound on data buffers; most jobs use far less]:SIZE: ' \
      '--json[Print one JSON document]' \
      '--color=[When to use colour]:auto|always|never:(auto always never)' \
      '-q[Print only results and errors]' \
      '--quiet[Print only results and errors]' \
      '-v[Say more, and abbreviate less]' \
      '--verbose[Say more, and abbreviate less]'
    ;;
  reshard)
    _arguments \
      ':SRC:_files' \
      ':DST:_files' \
      '-h[Print this help]' \
      '--help[Print this help]' \
      '--keep-format[Copy weights that have no ranks; without it, they may become DCP]' \
      '--experts=[Whether the new job has a second optimizer for its experts, as under EP]:apart|together:(apart together)' \
      '--upgrade-optimizer[Write an optimizer that only older frameworks load in today'\''s form]' \
      '--world-size=[Split over N ranks, each tensor on the dim that it is split on now]:N: ' \
      '--shard-dim=[With --world-size\: split every tensor on this dim]:D|largest:(largest)' \
      '--mesh=[The new job'\''s mesh, outermost axis first]:NAME=N,...: ' \
      '--layout=[A mesh and placement rules; see shardkit-layout(5)]:FILE:_files' \
      '--like=[Take the boxes and owners of another checkpoint]:CKPT:_files' \
      '--plan=[A plan that `shardkit plan -o` wrote]:FILE:_files' \
      '--dedup=[Which rank writes an item that several hold]:balanced|lowest:(balanced lowest)' \
      '*--include=[Use only the keys that match; * crosses dots]:GLOB: ' \
      '*--exclude=[Leave out the keys that match]:GLOB: ' \
      '*--rename=[Replace each match in the keys, after choosing them; $1 is a group]:REGEX=TEXT: ' \
      '--flat-params=[The names and shapes inside FSDP1'\''s flat parameters]:FILE:_files' \
      '--model=[See only the weights, as the transformers model in this folder or config has them, with LoRA merged; a step'\''s own config and tokenizer win over a folder'\''s]:CKPT:_files' \
      '--mapping=[Rules for a model in place of the built-in ones; see shardkit-mapping(5)]:FILE:_files' \
      '*--copy=[Add a key with the value of another, before --rename]:KEY=NEW_KEY: ' \
      '*--set=[Give objects or scalar tensors a new value, of the type that they have]:GLOB=JSON: ' \
      '--dtype=[Cast the weights; optimizer state, scales and what a model keeps in float32 are spared]:float32|bfloat16|float16|float64:(float32 bfloat16 float16 float64)' \
      '--compress=[Compress DCP records, at level 1 unless told; loading them needs PyTorch 2.7]:zstd[\:LEVEL]:(zstd)' \
      '*--allow=[Accept one kind of loss, by the code that a refusal names]:CODE: ' \
      '--dry-run[Show what would be written, and write nothing]' \
      '--force[Replace a checkpoint at the target, once the new one is complete]' \
      '--threads=[Use at most N threads]:N: ' \
      '--memory=[The bound on data buffers; most jobs use far less]:SIZE: ' \
      '--json[Print one JSON document]' \
      '--color=[When to use colour]:auto|always|never:(auto always never)' \
      '-q[Print only results and errors]' \
      '--quiet[Print only results and errors]' \
      '-v[Say more, and abbreviate less]' \
      '--verbose[Say more, and abbreviate less]'
    ;;
  convert)
    _arguments \
      ':SRC:_files' \
      ':DST:_files' \
      '-h[Print this help]' \
      '--help[Print this help]' \
      '--to=[The format to write; a framework may be followed by \:DIALECT]:dcp|safetensors|hf|torch|megatron|torchtitan:(dcp safetensors hf torch megatron torchtitan)' \
      '--max-shard-size=[With --to hf\: the most tensor data in a file of several tensors]:SIZE: ' \
      '--world-size=[Split over N ranks, each tensor on the dim that it is split on now]:N: ' \
      '--shard-dim=[With --world-size\: split every tensor on this dim]:D|largest:(largest)' \
      '--mesh=[The new job'\''s mesh, outermost axis first]:NAME=N,...: ' \
      '--layout=[A mesh and placement rules; see shardkit-layout(5)]:FILE:_files' \
      '--like=[Take the boxes and owners of another checkpoint]:CKPT:_files' \
      '--plan=[A plan that `shardkit plan -o` wrote]:FILE:_files' \
      '--dedup=[Which rank writes an item that several hold]:balanced|lowest:(balanced lowest)' \
      '*--include=[Use only the keys that match; * crosses dots]:GLOB: ' \
      '*--exclude=[Leave out the keys that match]:GLOB: ' \
      '*--rename=[Replace each match in the keys, after choosing them; $1 is a group]:REGEX=TEXT: ' \
      '--flat-params=[The names and shapes inside FSDP1'\''s flat parameters]:FILE:_files' \
      '--model=[See only the weights, as the transformers model in this folder or config has them, with LoRA merged; a step'\''s own config and tokenizer win over a folder'\''s]:CKPT:_files' \
      '--mapping=[Rules for a model in place of the built-in ones; see shardkit-mapping(5)]:FILE:_files' \
      '*--copy=[Add a key with the value of another, before --rename]:KEY=NEW_KEY: ' \
      '*--set=[Give objects or scalar tensors a new value, of the type that they have]:GLOB=JSON: ' \
      '--dtype=[Cast the weights; optimizer state, scales and what a model keeps in float32 are spared]:float32|bfloat16|float16|float64:(float32 bfloat16 float16 float64)' \
      '--compress=[Compress DCP records, at level 1 unless told; loading them needs PyTorch 2.7]:zstd[\:LEVEL]:(zstd)' \
      '*--allow=[Accept one kind of loss, by the code that a refusal names]:CODE: ' \
      '--dry-run[Show what would be written, and write nothing]' \
      '--force[Replace a checkpoint at the target, once the new one is complete]' \
      '--threads=[Use at most N threads]:N: ' \
      '--memory=[The bound on data buffers; most jobs use far less]:SIZE: ' \
      '--json[Print one JSON document]' \
      '--color=[When to use colour]:auto|always|never:(auto always never)' \
      '-q[Print only results and errors]' \
      '--quiet[Print only results and errors]' \
      '-v[Say more, and abbreviate less]' \
      '--verbose[Say more, and abbreviate less]'
    ;;
  average)
    _arguments \
      '*:SRC:_files' \
      '-h[Print this help]' \
      '--help[Print this help]' \
      '-o+[Where to write, on a disk or under s3\://; it appears whole or not at all]:CKPT:_files' \
      '--output=[Where to write, on a disk or under s3\://; it appears whole or not at all]:CKPT:_files' \
      '--weights=[A weight for each source, with steps oldest first; they are divided by their sum]:X,Y,...: ' \
      '--to=[The format to write; a framework may be followed by \:DIALECT]:dcp|safetensors|hf|torch|megatron|torchtitan:(dcp safetensors hf torch megatron torchtitan)' \
      '--max-shard-size=[With --to hf\: the most tensor data in a file of several tensors]:SIZE: ' \
      '--world-size=[Split over N ranks, each tensor on the dim that it is split on now]:N: ' \
      '--shard-dim=[With --world-size\: split every tensor on this dim]:D|largest:(largest)' \
      '--mesh=[The new job'\''s mesh, outermost axis first]:NAME=N,...: ' \
      '--layout=[A mesh and placement rules; see shardkit-layout(5)]:FILE:_files' \
      '--like=[Take the boxes and owners of another checkpoint]:CKPT:_files' \
      '--plan=[A plan that `shardkit plan -o` wrote]:FILE:_files' \
      '--dedup=[Which rank writes an item that several hold]:balanced|lowest:(balanced lowest)' \
      '*--include=[Use only the keys that match; * crosses dots]:GLOB: ' \
      '*--exclude=[Leave out the keys that match]:GLOB: ' \
      '*--rename=[Replace each match in the keys, after choosing them; $1 is a group]:REGEX=TEXT: ' \
      '--flat-params=[The names and shapes inside FSDP1'\''s flat parameters]:FILE:_files' \
      '--model=[See only the weights, as the transformers model in this folder or config has them, with LoRA merged; a step'\''s own config and tokenizer win over a folder'\''s]:CKPT:_files' \
      '--mapping=[Rules for a model in place of the built-in ones; see shardkit-mapping(5)]:FILE:_files' \
      '*--copy=[Add a key with the value of another, before --rename]:KEY=NEW_KEY: ' \
      '*--set=[Give objects or scalar tensors a new value, of the type that they have]:GLOB=JSON: ' \
      '--dtype=[Cast the weights; optimizer state, scales and what a model keeps in float32 are spared]:float32|bfloat16|float16|float64:(float32 bfloat16 float16 float64)' \
      '--compress=[Compress DCP records, at level 1 unless told; loading them needs PyTorch 2.7]:zstd[\:LEVEL]:(zstd)' \
      '*--allow=[Accept one kind of loss, by the code that a refusal names]:CODE: ' \
      '--dry-run[Show what would be written, and write nothing]' \
      '--force[Replace a checkpoint at the target, once the new one is complete]' \
      '--threads=[Use at most N threads]:N: ' \
      '--memory=[The bound on data buffers; most jobs use far less]:SIZE: ' \
      '--json[Print one JSON document]' \
      '--color=[When to use colour]:auto|always|never:(auto always never)' \
      '-q[Print only results and errors]' \
      '--quiet[Print only results and errors]' \
      '-v[Say more, and abbreviate less]' \
      '--verbose[Say more, and abbreviate less]'
    ;;
esac
