#include "job/option.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/strings.h"
#include "base/units.h"

namespace bitsmith {

std::string_view command_name(Commands command) {
  constexpr std::string_view kNames[] = {"build", "quantize", "convert", "plan", "eval"};
  return kNames[std::countr_zero(command)];
}

Option::Option(OptionTable& table, Kind own_kind, std::string_view own_names, Commands commands,
               std::string_view own_help, OptionTraits own_traits)
    : kind(own_kind), names(own_names), help(own_help), traits(std::move(own_traits)) {
  for (const OptionVariant& variant : traits.variants) {
    if (!table.is(variant.commands)) continue;
    if (!variant.names.empty()) names = variant.names;
    if (!variant.preset.empty()) traits.preset = variant.preset;
    if (!variant.choices.empty()) traits.choices = variant.choices;
    if (variant.single) kind = Kind::kText;
    traits.required |= variant.required;
  }
  if (!traits.preset.empty()) words_.emplace_back(traits.preset);
  if (table.is(commands)) table.all_.push_back(this);
}

Words Option::files() const {
  Words paths = traits.reads == Reads::kFile ? words_ : Words();
  std::erase(paths, traits.builtin);
  return paths;
}

std::string_view Option::flag() const {
  const std::string_view from = names.substr(names.starts_with('-') ? names.find("--") : 0);
  return from.substr(0, from.find(','));
}

std::string Option::keyword() const { return replaced(lower_case(trimmed(flag(), "-")), "-", "_"); }

std::string Option::checked(std::string word, std::string_view label) const {
  if (word.empty() && traits.changes != changes::kNothing)
    fail(ErrorKind::kUsage, "{} is empty; give it a value", label);
  if (kind != Kind::kSwitch && word == "True" && label != flag())
    fail(ErrorKind::kUsage, "{} is not a switch; give it a value", label);
  if (kind == Kind::kSwitch) {
    word = lower_case(word);
    const auto is_one_of = [&](std::initializer_list<std::string_view> words) {
      return std::ranges::count(words, word) > 0;
    };
    if (is_one_of({"false", "f", "no", "n", "off", "disable", "-", "0"})) return {};
    if (is_one_of({"true", "t", "yes", "y", "on", "enable", "+", "1"})) return "true";
    fail(ErrorKind::kUsage, "{} is '{}'; give True or False", label, word);
  }
  if (!traits.choices.empty() && std::ranges::count(traits.choices, word = lower_case(word)) == 0) {
    fail(ErrorKind::kUsage, "{} is '{}'; use one of {}", label, word, fmt::to_string(fmt::join(traits.choices, ", ")));
  }
  if (kind == Kind::kSize) return std::to_string(parse_size(word, label));
  if (traits.typed_sizes) parse_size(word, label);
  if (kind != Kind::kCount) return word;
  std::erase_if(word, [](char letter) { return letter == '_' || letter == ' ' || letter == '+'; });
  const bool hexadecimal = word.starts_with("0x");
  const auto number = parse_integer<int64_t>(word.substr(hexadecimal ? 2 : 0), hexadecimal ? 16 : 10);
  if (number && *number >= traits.least && *number <= traits.most) return std::to_string(*number);
  fail(ErrorKind::kUsage, "{} is {}; give a whole number from {}{}", label, word, traits.least,
       traits.most < std::numeric_limits<int64_t>::max() ? " to " + format_count(traits.most) : " up");
}

void Option::set(Words values, std::string_view label) {
  if (label.empty()) label = flag();
  if (!traits.refusal.empty()) fail(ErrorKind::kUsage, "{} is not supported; {}", label, traits.refusal);
  if (kind != Kind::kList && values.size() != 1)
    fail(ErrorKind::kUsage, "{} has {} values; give one", label, values.size());
  for (std::string& word : values) word = checked(std::move(word), label);
  given_ = !values.empty() && !values.front().empty();
  words_ = std::move(values);
}

void OptionTable::set(const std::string& keyword, Words values) {
  Words known;
  for (Option* option : all_) {
    if (option->keyword() == keyword) return option->set(std::move(values), keyword);
    if (option->traits.refusal.empty()) known.push_back(option->keyword());
  }

  fail(ErrorKind::kUsage, "there is no keyword {} (flag --{}); use {}, threads or device", keyword,
       replaced(keyword, "_", "-"), fmt::to_string(fmt::join(known, ", ")));
}

}  // namespace bitsmith
