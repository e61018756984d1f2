#pragma once

#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bitsmith {

// What an option is. job/options.h lists them.

using Words = std::vector<std::string>;

// A set of the commands that run a job.
using Commands = unsigned;
namespace cmd {
inline constexpr Commands kBuild = 1, kQuantize = 2, kConvert = 4, kPlan = 8, kEval = 16, kAll = 31;
}  // namespace cmd

std::string_view command_name(Commands command);

// What an option changes. Any of these tells a rerun from another command, and all but kScores put it into the card's
// command. The last three also put it into that step's key, beside the text and the bits, which are always there.
using Changes = unsigned;
namespace changes {
inline constexpr Changes kNothing = 0, kScores = 1, kFiles = 2, kText = 4, kMeasurements = 8, kWeights = 16;
}  // namespace changes

// An input is never written over, is published by its name alone, and counts in a key by its contents.
enum class Reads { kNothing, kFile, kModel };

// How an option differs in some commands.
struct OptionVariant {
  Commands commands = 0;
  std::string_view names = {}, preset = {};
  Words choices = {};
  bool required = false, single = false;  // single: a list that takes one value
};

struct OptionTraits {
  std::string_view value = {};   // as the help shows it: "FILE"
  std::string_view preset = {};  // the default, if it is a fixed one
  Changes changes = changes::kNothing;
  Reads reads = Reads::kNothing;
  std::string_view builtin = {};  // a word that stands for something in the program, and not for a file
  int64_t least = 1, most = std::numeric_limits<int64_t>::max();
  Words choices = {};  // letter case is ignored
  bool required = false;
  bool one_value_each = false;    // a list that takes one value for each use of the flag
  bool typed_sizes = false;       // sizes that stay as they were typed, since they become part of a name
  std::string_view refusal = {};  // why another tool's flag is not supported. The help leaves it out
  std::vector<OptionVariant> variants = {};
};

class OptionTable;

class Option {
 public:
  enum class Kind { kSwitch, kText, kList, kCount, kSize };

  // `names` are such as "-o,--output", or "SOURCE" for a positional. The option joins the table.
  Option(OptionTable& table, Kind kind, std::string_view names, Commands commands, std::string_view help,
         OptionTraits traits);
  Option(const Option&) = delete;
  Option& operator=(const Option&) = delete;

  // Checks the values as they were typed. `label` names the option in an error.
  void set(Words values, std::string_view label = {});
  // Whether it was given, and for a switch whether it is on.
  explicit operator bool() const { return given_; }
  // Numbers are in plain digits, and choices in lower case.
  const Words& words() const { return words_; }
  // Those that name files to read.
  Words files() const;

  std::string_view flag() const;  // its first long name
  std::string keyword() const;    // in Python

  Kind kind;
  std::string_view names, help;
  OptionTraits traits;

 private:
  std::string checked(std::string word, std::string_view label) const;

  Words words_;
  bool given_ = false;
};

template <Option::Kind kKind>
class OptionOf : public Option {
 public:
  OptionOf(OptionTable& table, std::string_view all_names, Commands commands, std::string_view help_text,
           OptionTraits own = {})
      : Option(table, kKind, all_names, commands, help_text, std::move(own)) {}

  // The value, or else the default. Text that has neither is empty.
  decltype(auto) operator*() const {
    if constexpr (kKind == Kind::kList) {
      return words();
    } else if constexpr (kKind == Kind::kText) {
      return words().empty() ? std::string() : words().front();
    } else {
      return int64_t{std::stoll(words().at(0))};
    }
  }
  std::optional<int64_t> number() const { return words().empty() ? std::nullopt : std::optional(**this); }
};

class OptionTable {
 public:
  using Switch = OptionOf<Option::Kind::kSwitch>;
  using Text = OptionOf<Option::Kind::kText>;
  using List = OptionOf<Option::Kind::kList>;
  using Count = OptionOf<Option::Kind::kCount>;
  using Size = OptionOf<Option::Kind::kSize>;

  explicit OptionTable(Commands command) : command_(command) {}

  Commands command() const { return command_; }
  bool is(Commands commands) const { return (command_ & commands) != 0; }
  // Those that the command takes, in order.
  std::span<Option* const> all() const { return all_; }
  // By Python's name for it.
  void set(const std::string& keyword, Words values);

 private:
  friend class Option;

  Commands command_;
  std::vector<Option*> all_;
};

}  // namespace bitsmith
