#include "cli/command.hpp"

#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

std::vector<MeshAxis> parse_mesh_axes(const std::string& text) {
  std::vector<MeshAxis> axes;
  for (const std::string& axis : split(text, ',')) {
    const std::vector<std::string> halves = split(axis, '=');
    if (halves.size() != 2 || halves[0].empty() || halves[0].find(' ') != std::string::npos) {
      throw_wrong_value("axes with their sizes, such as ddp=2,fsdp=3");
    }
    axes.push_back({halves[0], to_int(halves[1], 1, kMostRanks)});
  }
  return axes;
}

int to_zstd_level(const std::string& text) {
  constexpr int kDefaultLevel = 1;
  constexpr int kHighestLevel = 22;
  constexpr std::string_view kWithLevel = "zstd:";
  if (text == "zstd") return kDefaultLevel;
  if (!text.starts_with(kWithLevel)) throw_wrong_value("zstd or zstd:LEVEL");
  return to_int(text.substr(kWithLevel.size()), 1, kHighestLevel);
}

void add_layout_flags(Flags& flags, LayoutOptions& options) {
  flags.group("Layout");
  flags.option(
      {"--world-size", "N", "Split over N ranks, each tensor on the dim that it is split on now"},
      [&](const std::string& text) { options.world_size = to_int(text, 1, kMostRanks); });
  flags.option({"--shard-dim", "D|largest", "With --world-size: split every tensor on this dim"},
               [&](const std::string& text) {
                 options.shard_largest_dim = text == "largest";
                 options.shard_dim = parse_integer(text);
                 if (!options.shard_largest_dim && !options.shard_dim) {
                   throw_wrong_value("a dim or 'largest'");
                 }
               });
  flags.option({"--mesh", "NAME=N,...", "The new job's mesh, outermost axis first"},
               [&](const std::string& text) { options.mesh = parse_mesh_axes(text); });
  flags.option({"--layout", "FILE", "A mesh and placement rules; see shardkit-layout(5)"},
               options.layout_file);
  flags.option({"--like", "CKPT", "Take the boxes and owners of another checkpoint"}, options.like);
  flags.option({"--plan", "FILE", "A plan that `shardkit plan -o` wrote"}, options.plan_file);
  flags.choice({.names = "--dedup",
                .help = "Which rank writes an item that several hold",
                .fallback = "balanced"},
               {"balanced", "lowest"}, [&](const std::string& text) {
                 options.dedup = text == "lowest" ? Dedup::lowest : Dedup::balanced;
               });
  flags.exclusive({"--world-size", "--mesh", "--layout", "--like", "--plan"});
  flags.needs("--shard-dim", "--world-size");
}

}  // namespace

void add_key_flags(Flags& flags, OpenOptions& options) {
  flags.group("Keys");
  flags.option({"--include", "GLOB", "Use only the keys that match; * crosses dots"},
               options.include);
  flags.option({"--exclude", "GLOB", "Leave out the keys that match"}, options.exclude);
  flags.option({"--rename", "REGEX=TEXT",
                "Replace each match in the keys, after choosing them; $1 is a group"},
               options.rename);
  flags.option({"--flat-params", "FILE", "The names and shapes inside FSDP1's flat parameters"},
               options.flat_params);
  flags.option(
      {"--model", "CKPT",
       "See only the weights, as the transformers model in this folder or config has them, with "
       "LoRA merged; a step's own config and tokenizer win over a folder's"},
      options.model);
  flags.option({"--mapping", "FILE",
                "Rules for a model in place of the built-in ones; see shardkit-mapping(5)"},
               options.mapping);
}

void add_content_flags(Flags& flags, OpenOptions& open, WriteOptions& options) {
  add_layout_flags(flags, options.layout);
  add_key_flags(flags, open);
  flags.option({"--copy", "KEY=NEW_KEY", "Add a key with the value of another, before --rename"},
               open.copy);
  flags.option({"--set", "GLOB=JSON",
                "Give objects or scalar tensors a new value, of the type that they have"},
               options.set);
  flags.group("Writing");
  flags.choice({.names = "--dtype",
                .help = "Cast the weights; optimizer state, scales and what a model keeps in "
                        "float32 are spared"},
               {"float32", "bfloat16", "float16", "float64"},
               [&](const std::string& name) { options.dtype = find_dtype(name); });
  flags.option({"--compress", "zstd[:LEVEL]",
                "Compress DCP records, at level 1 unless told; loading them needs PyTorch 2.7"},
               [&](const std::string& text) { options.zstd_level = to_zstd_level(text); });
  flags.option({.names = "--allow",
                .value = "CODE",
                .help = "Accept one kind of loss, by the code that a refusal names",
                .repeats = true},
               [&](const std::string& text) {
                 std::ranges::copy(split(text, ','), std::back_inserter(options.allow));
               });
}

void add_reshard_flags(Flags& flags, WriteOptions& options) {
  flags.flag("--keep-format", options.keep_format,
             "Copy weights that have no ranks; without it, they may become DCP");
  flags.option(
      {"--experts", "apart|together",
       "Whether the new job has a second optimizer for its experts, as under EP", "as saved"},
      [&](const std::string& text) {
        if (text != "apart" && text != "together") throw_wrong_value("apart or together");
        options.optimizer.experts = text == "apart" ? Experts::apart : Experts::together;
      });
  flags.flag("--upgrade-optimizer", options.optimizer.upgrade,
             "Write an optimizer that only older frameworks load in today's form");
}

void add_resource_flags(Flags& flags, Resources& resources) {
  constexpr int kMostThreads = 1024;
  flags.group("Resources");
  flags.option(
      {"--threads", "N", "Use at most N threads", "one a core, and more where requests wait"},
      [&](const std::string& text) { resources.threads = to_int(text, 1, kMostThreads); });
  flags.option({"--memory", "SIZE", "The bound on data buffers; most jobs use far less",
                "512MiB, or a quarter of a cgroup's limit"},
               [&](const std::string& text) { resources.memory_bytes = to_size(text); });
}

void add_output_flags(Flags& flags, Console& console) {
  flags.group("Output");
  flags.flag("--json", console.json, "Print one JSON document");
  flags.choice({.names = "--color", .help = "When to use colour", .fallback = "auto"},
               {"auto", "always", "never"}, [&](const std::string& text) {
                 if (text == "always") console.color = ColorMode::always;
                 if (text == "never") console.color = ColorMode::never;
               });
  flags.flag("-q,--quiet", console.quiet, "Print only results and errors");
  flags.flag("-v,--verbose", console.verbose, "Say more, and abbreviate less");
}

}  // namespace shardkit::cli
