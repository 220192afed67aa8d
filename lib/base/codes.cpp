#include "lib/base/codes.hpp"

#include <algorithm>
#include <array>

#include "lib/base/errors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

using Level = FindingLevel;

struct CodeRow {
  Code code;
  FindingCode facts;
};

constexpr CodeRow damage(Code code, std::string_view name, Level level,
                         std::string_view next_step) {
  return {code, {.name = name, .level = level, .proves_damage = true, .next_step = next_step}};
}

constexpr CodeRow other_error(Code code, std::string_view name, Level level,
                              std::string_view next_step) {
  return {code, {.name = name, .level = level, .next_step = next_step}};
}

constexpr CodeRow inconclusive(Code code, std::string_view name, Level level,
                               std::string_view next_step) {
  return {code, {.name = name, .level = level, .next_step = next_step, .is_inconclusive = true}};
}

constexpr CodeRow warning(Code code, std::string_view name, Level level,
                          std::string_view next_step = {}) {
  return {code,
          {.name = name, .severity = Severity::warning, .level = level, .next_step = next_step}};
}

/// `next_step` says how to do without the loss.
constexpr CodeRow loss(Code code, std::string_view name, std::string_view next_step) {
  return {code,
          {.name = name,
           .severity = Severity::warning,
           .level = Level::writing,
           .next_step = next_step,
           .is_loss = true}};
}

constexpr CodeRow note(Code code, std::string_view name, Level level,
                       std::string_view next_step = {}) {
  return {code, {.name = name, .severity = Severity::note, .level = level, .next_step = next_step}};
}

constexpr std::string_view kCopyAgain =
    "copy the file again from where it was saved, or use an earlier step";
constexpr std::string_view kBadSave =
    "the job saved it wrongly: use another step, or leave the key out with --exclude";
constexpr std::string_view kDistrust =
    "do not load this checkpoint unless you trust where it came from";

constexpr std::array kCodeRows = {
    damage(
        Code::missing_metadata, "missing-metadata", Level::metadata,
        "if the save has ended, look for the index on its other hosts. If only the index is lost, "
        "the previous step's may fit: copy it here, and validate proves it by each record's shape "
        "and CRC. Else use an earlier step"),
    damage(Code::bad_metadata, "bad-metadata", Level::metadata, kCopyAgain),
    inconclusive(Code::limit, "limit", Level::metadata,
                 "no real checkpoint comes near this limit, so suspect the index"),
    damage(Code::rank_mismatch, "rank-mismatch", Level::metadata, kBadSave),
    damage(Code::out_of_bounds, "out-of-bounds", Level::metadata, kBadSave),
    damage(Code::overlap, "overlap", Level::metadata, kBadSave),
    damage(Code::gap, "gap", Level::metadata, kBadSave),
    damage(Code::missing_storage, "missing-storage", Level::metadata, kBadSave),
    other_error(Code::unsafe_path, "unsafe-path", Level::metadata, kDistrust),
    damage(
        Code::missing_file, "missing-file", Level::metadata,
        "copy the file from where it was saved, which may be another host, or use an earlier step"),
    damage(Code::truncated_file, "truncated-file", Level::metadata, kCopyAgain),
    inconclusive(Code::unknown_transform, "unknown-transform", Level::metadata,
                 "load it with the extension that wrote it, and save it without"),
    damage(Code::bad_record, "bad-record", Level::headers, kCopyAgain),
    damage(Code::record_mismatch, "record-mismatch", Level::headers, kBadSave),
    damage(Code::checksum, "checksum", Level::deep, kCopyAgain),
    damage(Code::replica_mismatch, "replica-mismatch", Level::deep,
           "use an earlier step if it is a parameter; leave a buffer out with --exclude"),
    damage(Code::mixed_saves, "mixed-saves", Level::deep,
           "copy that file again from this step's save, or use an earlier step"),
    damage(Code::shape_conflict, "shape-conflict", Level::metadata,
           "look for a lost file on the job's other hosts; else use an earlier step"),
    damage(Code::misfit, "misfit", Level::metadata,
           "correct the config or export the model again; else use an earlier step"),
    damage(Code::non_finite, "non-finite", Level::finite,
           "if the run diverged, use an earlier step; if it is a mask, --exclude this key"),
    other_error(Code::missing_key, "missing-key", Level::against,
                "map the names with --rename, or pass --allow-partial"),
    other_error(Code::size_mismatch, "size-mismatch", Level::against,
                "check that both come from the same model configuration"),
    other_error(Code::group_mismatch, "group-mismatch", Level::against,
                "give the job the groups that the checkpoint has, or map the names with --rename"),
    other_error(Code::parallelism_mismatch, "parallelism-mismatch", Level::against,
                "`shardkit reshard` writes a run that the job loads"),
    other_error(
        Code::missing_part, "missing-part", Level::against,
        "if the save has ended, it did not finish: use an earlier step, or pass --allow-partial"),
    warning(Code::unmatched, "unmatched", Level::opening),
    warning(Code::newer_version, "newer-version", Level::opening),
    warning(Code::suspect_callable, "suspect-callable", Level::opening, kDistrust),
    warning(Code::unverified, "unverified", Level::opening),
    note(Code::not_portable, "not-portable", Level::metadata,
         "`shardkit convert --to dcp` writes an index that every version opens; a value keeps "
         "its needs unless --exclude leaves it out"),
    warning(Code::rank_hole, "rank-hole", Level::metadata,
            "check that every rank took part in the save"),
    warning(
        Code::no_data, "no-data", Level::metadata,
        "the job saved no values here; check how it gathers its state, and use an earlier step"),
    warning(Code::unread, "unread", Level::metadata,
            "the verdict does not cover it; check it by itself if it matters"),
    warning(Code::megatron_optimizer, "megatron-optimizer", Level::metadata),
    warning(Code::unreadable, "unreadable", Level::headers),
    warning(Code::missing_state, "missing-state", Level::headers,
            "a new job asks for that state; load with allow_partial_load, or freeze the parameter"),
    warning(Code::uneven_steps, "uneven-steps", Level::deep,
            "compare it with the step before, using diff; a file may be left from that save"),
    warning(
        Code::unlike_master, "unlike-master", Level::deep,
        "a job that loads the optimizer goes on from the master weights; check that this is meant"),
    warning(Code::zeros, "zeros", Level::finite,
            "check that the file was copied whole, and that every rank saved its values"),
    note(Code::no_checksum, "no-checksum", Level::deep,
         "compare it with a trusted copy, using diff --values"),
    warning(Code::unchecked, "unchecked", Level::reading, "`shardkit validate` checks every CRC"),
    warning(Code::dtype_change, "dtype-change", Level::against,
            "PyTorch casts without a word; check that this is meant"),
    warning(Code::per_rank_state, "per-rank-state", Level::writing),
    warning(Code::batch_size, "batch-size", Level::writing),
    warning(Code::format_changed, "format-changed", Level::writing),
    warning(Code::mesh_lost, "mesh-lost", Level::writing),
    warning(Code::group_names, "group-names", Level::writing),
    warning(Code::uneven_split, "uneven-split", Level::writing),
    warning(Code::scattered_shard, "scattered-shard", Level::writing),
    warning(Code::uncut, "uncut", Level::writing),
    warning(Code::flat_params, "flat-params", Level::writing),
    warning(Code::dropped, "dropped", Level::writing),
    warning(Code::no_config, "no-config", Level::writing),
    warning(Code::own_config, "own-config", Level::opening),
    warning(Code::optimizer_in_export, "optimizer-in-export", Level::writing),
    warning(Code::underflow, "underflow", Level::writing),
    warning(Code::backup, "backup", Level::writing),
    warning(Code::averaged_optimizer, "averaged-optimizer", Level::writing),
    loss(Code::lost_state, "lost-state",
         "`convert --to dcp` keeps all that lies in a step, unless that is in pieces; for only the "
         "weights, name their part, "
         "or choose them with --include"),
    loss(Code::data_position, "data-position",
         "resume with as many ranks as saved it, or have the new job find its place in the data"),
    loss(Code::stale_names, "stale-names",
         "write a rule that matches the name in all of its keys, or leave the optimizer out with "
         "--exclude"),
    loss(Code::text_keys, "text-keys",
         "leave these keys out with --exclude; `convert --to dcp` keeps them as their job loads "
         "them"),
    loss(Code::overflow, "overflow",
         "choose a --dtype with a wider range; bfloat16 has that of float32"),
    loss(Code::narrowed_state, "narrowed-state",
         "by itself --dtype casts only weights, so select some, or drop it"),
    loss(Code::unaveraged, "unaveraged",
         "save an object's state_dict() in its place, or leave it out with --exclude; average a "
         "further part by its own path"),
    loss(
        Code::keyless, "keyless",
        "write the format of the source, which keeps them, or leave their keys out with --exclude"),
    loss(Code::unmapped_optimizer, "unmapped-optimizer",
         "--set gives a setting its value, and --exclude 'optim.*' leaves the optimizer out"),
    loss(Code::unwrapped, "unwrapped",
         "`convert --to dcp` without --dtype keeps a wrapper; or leave these keys out with "
         "--exclude"),
    loss(Code::unused_flag, "unused-flag", "`shardkit inspect` lists the keys"),
    loss(Code::unplaced, "unplaced", "--exclude leaves out the keys that the model does without"),
    loss(Code::unmerged_adapter, "unmerged-adapter",
         "merge the adapter into its base with --model"),
    loss(Code::lacks_keys, "lacks-keys",
         "if one is a tied weight or a master weight, add it with --copy"),
    loss(Code::guessed_groups, "guessed-groups", "`convert --to dcp` needs no such names"),
    loss(Code::outside_link, "outside-link", "put a copy in the link's place, or remove the link"),
    loss(Code::unmapped_setting, "unmapped-setting",
         "if the model has such a setting, compare the two in a check of your own --mapping"),
    loss(Code::unproven_state, "unproven-state",
         "if the weights were saved a step behind their masters, the output is right; else resume "
         "from the source, with the parallelism that saved it"),
    loss(Code::drifted_copies, "drifted-copies",
         "`shardkit validate` names the files; only the parallelism that saved them keeps all "
         "copies"),
    note(Code::unknown_setting, "unknown-setting", Level::opening,
         "if one of them changes the model, compare it in a check of your own --mapping"),
};

/// The rows in the order of the enum, so that a Code is a position.
constexpr auto kCodes = [] {
  std::array<FindingCode, kCodeRows.size()> codes;
  for (const CodeRow& row : kCodeRows) codes.at(static_cast<size_t>(row.code)) = row.facts;
  return codes;
}();

static_assert(std::none_of(kCodes.begin(), kCodes.end(),
                           [](const FindingCode& code) { return code.name.empty(); }),
              "each Code needs one row");

const FindingCode& facts_of(Code code) { return kCodes.at(static_cast<size_t>(code)); }

}  // namespace

std::string_view to_string(Severity severity) {
  constexpr std::array kNames = {"error", "warning", "note"};
  return kNames.at(static_cast<size_t>(severity));
}

std::span<const FindingCode> finding_codes() { return kCodes; }

const FindingCode* find_finding_code(std::string_view name) {
  for (const FindingCode& code : kCodes) {
    if (code.name == name) return &code;
  }
  return nullptr;
}

std::vector<Finding> check_code_names(std::span<const std::string> names) {
  std::vector<std::string_view> known;
  for (const FindingCode& code : kCodes) known.push_back(code.name);
  std::vector<Finding> warnings;
  for (const std::string& name : names) {
    if (find_finding_code(name) != nullptr) continue;
    warnings.push_back(make_finding(
        Code::unmatched, {.message = fmt::format("--ignore {} is no finding code{}", quote(name),
                                                 did_you_mean(name, known))}));
  }
  return warnings;
}

const FindingCode& code_of(const Finding& finding) {
  const FindingCode* code = find_finding_code(finding.code);
  if (code == nullptr) throw_cannot_run("{} is no finding code", quote(finding.code));
  return *code;
}

bool are_inconclusive(std::span<const Finding> findings) {
  const auto is_error = [](const Finding& finding) { return finding.severity == Severity::error; };
  return std::ranges::any_of(findings, is_error) &&
         std::ranges::all_of(findings, [&](const Finding& finding) {
           return !is_error(finding) || code_of(finding).is_inconclusive;
         });
}

bool proves_damage(const Finding& finding) {
  const FindingCode& code = code_of(finding);
  return finding.severity == Severity::error &&
         (code.proves_damage || code.severity != Severity::error);
}

Finding make_finding(Code code, Finding details) {
  details.code = facts_of(code).name;
  details.severity = facts_of(code).severity;
  return details;
}

bool has_code(const Finding& finding, Code code) { return finding.code == facts_of(code).name; }

}  // namespace shardkit
