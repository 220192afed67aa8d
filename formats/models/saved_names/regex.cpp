#include "formats/models/saved_names/regex.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <new>
#include <stdexcept>
#include <string>

#include "lib/base/errors.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models::saved_names {

struct Regex::Compiled {
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> groups{
      pcre2_match_data_create(2, nullptr), pcre2_match_data_free};
};

Regex::Regex(std::string_view pattern) : compiled_(std::make_unique<Compiled>()) {
  if (!compiled_->groups) throw std::bad_alloc();
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  compiled_->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                      0, &error, &error_offset, nullptr));
  if (!compiled_->code) throw std::logic_error("cannot compile " + std::string(pattern));
  // Where there is no JIT, the interpreter gives the same matches.
  pcre2_jit_compile(compiled_->code.get(), PCRE2_JIT_COMPLETE);
}

Regex::Regex(Regex&& other) noexcept = default;
Regex& Regex::operator=(Regex&& other) noexcept = default;
Regex::~Regex() = default;

std::optional<Regex::Match> Regex::search(std::string_view text) {
  const int result = pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                 text.size(), 0, 0, compiled_->groups.get(), nullptr);
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) throw_cannot_run("{} is too long for the name of a weight", quote(text));
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(compiled_->groups.get());
  Match match{.whole = text.substr(ends[0], ends[1] - ends[0])};
  if (result != 1 && ends[2] != PCRE2_UNSET) {
    match.first_group = text.substr(ends[2], ends[3] - ends[2]);
  }
  return match;
}

}  // namespace shardkit::models::saved_names
