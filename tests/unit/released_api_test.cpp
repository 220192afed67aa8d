/// What release 0.1.0 published must go on compiling, however a program spelled its use: a
/// function's address, a structured binding of a result, or options by position.
#include <doctest/doctest.h>

#include <type_traits>

#include "shardkit/compare.hpp"
#include "shardkit/reshard.hpp"
#include "shardkit/validate.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

template <auto kFunction, class Signature>
constexpr bool kIs = std::is_same_v<decltype(kFunction), Signature*>;

static_assert(kIs<&open_checkpoint,
                  std::shared_ptr<const StateDict>(const std::string&, const OpenOptions&)>);
static_assert(kIs<&list_entries, std::vector<EntryInfo>(const StateDict&)>);
static_assert(kIs<&read_box, void(const StateDict&, const std::string&, const Box&,
                                  std::span<std::byte>, const Resources&)>);
static_assert(
    kIs<&validate, ValidationReport(const StateDict&, const ValidateOptions&, const Resources&)>);
static_assert(kIs<&make_plan, Plan(const StateDict&, const LayoutOptions&)>);
static_assert(kIs<&compare, std::vector<Difference>(const StateDict&, const StateDict&,
                                                    const CompareOptions&, const Resources&)>);
static_assert(kIs<&reshard, ReshardReport(const StateDict&, const std::string&,
                                          const ReshardOptions&, const Resources&)>);

TEST_CASE("the released results keep their fields, and the released options their order") {
  const auto source =
      open_checkpoint(fixture("good/version_2_14"), {"", {"table", "nothing"}, {}, {"table=t"}});
  const auto [key, is_tensor, dtype, shape] = list_entries(*source).at(0);
  CHECK(std::tuple(key, is_tensor, dtype, shape.size()) ==
        std::tuple("t", true, DType::float32, 2U));

  const auto [ok, findings, totals] = validate(*source, {ValidationLevel::deep, nullptr, false});
  CHECK(std::tuple(ok, findings.size(), totals.at("unmatched")) ==
        std::tuple(true, totals.size(), 1));

  const auto [ranks, plan_warnings] = make_plan(*source, {2});
  CHECK(std::tuple(ranks.size(), plan_warnings.size()) == std::tuple(2U, 0U));

  const TempFolder work;
  const auto [written_bytes, warnings] = reshard(*source, work / "out", {{3}, std::nullopt, false});
  CHECK(written_bytes > 0);
  const auto [severity, code, finding_key, file, message, region, bytes] = warnings.at(0);
  CHECK(std::tuple(severity, code) == std::tuple(Severity::warning, "unmatched"));

  const auto [changed, kind, description] = compare(*source, *open_checkpoint(work / "out")).at(0);
  CHECK(std::tuple(changed, kind) == std::tuple("t", DifferenceKind::layout));
}

}  // namespace

}  // namespace shardkit::testing
