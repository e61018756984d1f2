#include "corpus/json_records.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "base/units.h"
#include "base/utf8.h"
#include "corpus/record_lists.h"

namespace bitsmith {

namespace {

constexpr size_t kNoEnd = std::string_view::npos;

// Finds where a value ends, so that the parser is given one record at a time.
class ValueEnd {
 public:
  // How much of `text` completes the value, or kNoEnd if it needs the text that follows too.
  size_t find(std::string_view text) {
    for (size_t i = 0; i < text.size(); ++i) {
      const char c = text[i];
      if (escaped_) {
        escaped_ = false;
      } else if (in_string_) {
        escaped_ = c == '\\';
        in_string_ = c != '"';
        if (c == '\n' || (!in_string_ && depth_ == 0)) return i + 1;
      } else if (c == '"') {
        in_string_ = true;
      } else if (c == '{' || c == '[') {
        ++depth_;
      } else if (c == '}' || c == ']') {
        if (depth_ == 0) return i;
        if (--depth_ == 0) return i + 1;
      } else if (depth_ == 0 && (c == ',' || static_cast<unsigned char>(c) <= ' ')) {
        return i;
      }
    }
    return kNoEnd;
  }

 private:
  int64_t depth_ = 0;
  bool in_string_ = false, escaped_ = false;
};

class JsonRecords {
 public:
  JsonRecords(TextFile& file, Omissions& omissions, RecordVisitor record, TextVisitor long_text, RecordTest is_record)
      : file_(file), omissions_(omissions), record_(record), long_text_(long_text), is_record_(is_record) {}

  void read() {
    for (bool first = true; wanted_ && next_byte() != '\0'; first = false) {
      if (next_byte() == '[') {
        read_list(0);
      } else {
        const std::string where = file_.where();
        const std::optional<Json> value = small_value(where);
        if (!value) {
          read_large(where, 0, first);
        } else if (first && next_byte() == '\0') {
          deliver_lone(*value, where);
        } else {
          deliver(*value, where);
        }
      }
    }
  }

 private:
  // After any white space; 0 at the end. Files that were joined have byte-order marks between their records.
  char next_byte() {
    while (true) {
      const std::string_view text = file_.peek(3);
      const size_t blank =
          text.starts_with("\xEF\xBB\xBF") ? 3 : std::min(text.find_first_not_of(" \t\r\n"), text.size());
      if (blank == 0) return text.empty() ? '\0' : text[0];
      file_.skip(blank);
    }
  }

  bool accept(char wanted) {
    if (next_byte() != wanted) return false;
    file_.skip(1);
    return true;
  }

  [[noreturn]] void refuse(std::string_view expected) {
    fail(ErrorKind::kInput, "{}: not valid JSON: {} where {} should be; mend the file or fetch it again", file_.where(),
         file_.peek().empty() ? "the file ends" : "something else stands", expected);
  }

  // Nothing, with nothing read, if the value is past kMaxRecordBytes.
  std::optional<Json> small_value(const std::string& where) {
    ValueEnd end;
    size_t length = 0;
    while (length <= kMaxRecordBytes) {
      const std::string_view more = file_.peek(length + 1).substr(length);
      const size_t found = end.find(more);
      length += std::min(found, more.size());
      if (found != kNoEnd || more.empty()) break;
    }
    if (length > kMaxRecordBytes) return std::nullopt;
    if (length == 0) refuse("a value");
    std::optional<Json> value(std::in_place, parse_python_json(file_.peek().substr(0, length), where));
    file_.skip(length);
    bytes_parsed_ += length;
    return value;
  }

  void deliver(const Json& value, const std::string& where) {
    const Json* list = find_field(value, Field::kRecords);
    bool is_wrapper = list != nullptr && list->is_array() && !list->empty() && list->front().is_structured();
    for (auto item = value.begin(); is_wrapper && item != value.end(); ++item) is_wrapper = !names_text(item.key());
    if (is_wrapper) return deliver_lists(value, where);
    wanted_ = wanted_ && record_(value, where);
  }

  void deliver_lone(const Json& value, const std::string& where) {
    const LoneObject kind =
        is_record_ != nullptr && is_record_(value) ? LoneObject::kRecord : classify_lone_object(value);
    if (kind != LoneObject::kColumns)
      return kind == LoneObject::kLists ? deliver_lists(value, where) : deliver(value, where);
    for (size_t i = 0; i < value.front().size(); ++i) {
      Json record = Json::object();
      for (const auto& [name, column] : value.get_ref<const Json::object_t&>()) record[name] = column[i];
      deliver(record, fmt::format("{}, record {}", where, i + 1));
    }
  }

  // Beside the records there may be lists of other things, such as the names of columns.
  bool is_list_to_read(const std::string& name, const Json& value, bool beside_wrapper) const {
    if (!holds_records(name, value)) return false;
    if (!beside_wrapper || names_field(name, Field::kRecords) || !value.is_array()) return true;
    const Json& first = value.front();
    if (first.is_object() && is_record_ != nullptr) return is_record_(first);
    return first.is_array() || is_text_or_record(first);
  }

  void deliver_lists(const Json& object, const std::string& where) {
    const bool has_wrapper = find_field(object, Field::kRecords) != nullptr;
    for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
      if (names_field(name, Field::kRecords) && value.is_array() && !value.empty() && role_of_turn(value.front())) {
        deliver(value, where);
      } else if (!is_list_to_read(name, value, has_wrapper)) {
        omissions_.add_field(name, value, {}, where);
      } else if (value.is_object()) {
        deliver_lists(value, where);
      } else {
        for (size_t i = 0; i < value.size(); ++i)
          deliver(value[i], fmt::format("{}, \"{:.60}\", record {}", where, name, i + 1));
      }
    }
  }

  void read_list(int depth) {
    Json chat = Json::array();
    std::string chat_where;
    size_t chat_start = 0;
    const auto end_chat = [&] {
      if (!chat.empty()) deliver(std::exchange(chat, Json::array()), chat_where);
    };
    file_.skip(1);
    for (int64_t number = 1; wanted_ && !accept(']'); ++number) {
      if (number > 1 && !accept(',')) refuse("a comma or ]");
      next_byte();
      const std::string where = fmt::format("{}, record {}", file_.where(), number);
      const size_t start = bytes_parsed_;
      std::optional<Json> value = small_value(where);
      const auto role = value ? role_of_turn(*value) : std::nullopt;
      if (!role && (!value || chat.empty() || find_field(*value, Field::kRole) == nullptr)) {
        end_chat();
        value ? deliver(*value, where) : read_large(where, depth + 1);
        continue;
      }
      if (start - chat_start > (role == "user" ? kMaxRecordBytes / 2 : kMaxRecordBytes)) end_chat();
      if (chat.empty()) std::tie(chat_where, chat_start) = std::pair(where, start);
      chat.push_back(std::move(*value));
    }
    end_chat();
  }

  // With `may_hold_lists`, an object is the file's first value or lies in that, and may be no record itself.
  void read_large(const std::string& where, int depth, bool may_hold_lists = false) {
    constexpr int kDeepestLargeValue = 8;
    const char first = depth > kDeepestLargeValue ? '\0' : next_byte();
    if (first == '"') return read_long_string(where);
    if (first == '[') return read_list(depth);
    if (first == '{') return read_large_object(where, depth, may_hold_lists);
    refuse_size(where);
  }

  [[noreturn]] static void refuse_size(const std::string& where) {
    fail(ErrorKind::kInput, "{}: the record is over {}, and is not one text or one list; split it into records", where,
         format_size(kMaxRecordBytes));
  }

  void read_large_object(const std::string& where, int depth, bool may_hold_lists) {
    Json small_fields = Json::object();
    size_t small_bytes = 0;
    bool streamed = false, listing = false;
    const auto is_record_so_far = [&] {
      return (streamed && !listing) ||
             std::ranges::any_of(small_fields.get_ref<const Json::object_t&>(), [](const auto& member) {
               return names_text(member.first) && !holds_records(member.first, member.second);
             });
    };
    const auto flush_lists = [&] {
      streamed = listing = true;
      small_bytes = 0;
      deliver_lists(std::exchange(small_fields, Json::object()), where);
    };
    file_.skip(1);
    for (bool first = true; wanted_ && !accept('}'); first = false) {
      if (!first && !accept(',')) refuse("a comma or }");
      if (next_byte() != '"') refuse("a field's name");
      const size_t start = bytes_parsed_;
      const std::optional<Json> key = small_value(where);
      if (!key) refuse_size(where);
      if (!accept(':')) refuse("a colon");
      const auto& name = key->get_ref<const std::string&>();
      const char opener = next_byte();
      if (std::optional<Json> value = small_value(where)) {
        small_fields[name] = std::move(*value);
        small_bytes += bytes_parsed_ - start;
        if (small_bytes > 2 * kMaxRecordBytes && may_hold_lists && !is_record_so_far()) flush_lists();
        if (small_bytes > 2 * kMaxRecordBytes || std::ssize(small_fields) > kMaxJsonKeys) refuse_size(where);
      } else if (may_hold_lists && opener != '"' && comes_with_records(name) && !is_record_so_far()) {
        flush_lists();
        read_large(where, depth + 1, true);
      } else if (names_text(name) || names_field(name, opener == '[' ? Field::kRecords : Field::kContent)) {
        if (opener == '{') refuse_size(where);
        streamed = true;
        read_large(where, depth + 1);
      } else {
        omissions_.add(fmt::format("the field \"{:.60}\"", name), where);
        skip_value();
      }
    }
    if (listing) return flush_lists();
    if (!streamed) return may_hold_lists ? deliver_lone(small_fields, where) : deliver(small_fields, where);
    for (const auto& [name, value] : small_fields.get_ref<const Json::object_t&>()) {
      omissions_.add_field(name, value, {}, where);
    }
  }

  // Of the large value that comes next.
  bool comes_with_records(const std::string& name) {
    std::string_view text = file_.peek(kMaxRecordBytes).substr(0, kMaxRecordBytes);
    if (!text.starts_with('[')) return may_list_records(name);
    text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n", 1), text.size()));
    const size_t length = text.starts_with('{') || text.starts_with('"') ? ValueEnd().find(text) : kNoEnd;
    if (length == kNoEnd) return may_list_records(name);
    return holds_records(name, Json::array({parse_python_json(text.substr(0, length), file_.where())}));
  }

  void skip_value() {
    ValueEnd end;
    for (size_t found = kNoEnd; found == kNoEnd;) {
      const std::string_view text = file_.peek();
      if (text.empty()) refuse("the end of a value");
      found = end.find(text);
      file_.skip(std::min(found, text.size()));
    }
  }

  // Each part is parsed as a string of its own, so none may end inside a character, an escape or a surrogate pair.
  void read_long_string(const std::string& where) {
    constexpr size_t kPartBytes = 1 << 16, kLookAhead = 16;
    file_.skip(1);
    for (bool last = false; wanted_ && !last;) {
      const std::string_view text = file_.peek(kPartBytes + kLookAhead);
      size_t length = 0;
      while (length < text.size() && text[length] != '"' &&
             (length < kPartBytes || is_utf8_continuation(text[length]))) {
        length += text[length] == '\\' ? escape_length(text.substr(length)) : 1;
      }
      if (length >= text.size()) {
        file_.skip(text.size());
        refuse("a closing quote");
      }
      last = text[length] == '"';
      const Json part = parse_python_json(fmt::format("\"{}\"", text.substr(0, length)), where);
      file_.skip(length + (last ? 1 : 0));
      wanted_ = long_text_(part.get_ref<const std::string&>(), last);
    }
  }

  static size_t escape_length(std::string_view text) {
    if (!text.starts_with("\\u")) return 2;
    const std::string high_byte = lower_case(text.substr(2, 2));
    return high_byte >= "d8" && high_byte <= "db" ? 12 : 6;
  }

  TextFile& file_;
  Omissions& omissions_;
  RecordVisitor record_;
  TextVisitor long_text_;
  RecordTest is_record_;
  size_t bytes_parsed_ = 0;
  bool wanted_ = true;
};

}  // namespace

void read_json_records(TextFile& file, Omissions& omissions, RecordVisitor record, TextVisitor long_text,
                       RecordTest is_record) {
  JsonRecords(file, omissions, record, long_text, is_record).read();
}

size_t json_value_length(std::string_view text) { return ValueEnd().find(text); }

}  // namespace bitsmith
