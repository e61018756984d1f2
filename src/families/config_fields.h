#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace bitsmith {

// Well above any published model, and low enough that no count of bytes overflows.
inline constexpr int kMaxLayers = 1024, kMaxHidden = 65'536, kMaxVocab = 4'194'304, kMaxHeads = 1024;
inline constexpr int kMaxHeadDim = 1024, kMaxWidth = 262'144, kMaxExperts = 4096, kMaxPositions = 1 << 30;
inline constexpr int kMaxConvWidth = 16;

// Typed, bounded access to one object of a config. A null counts as absent, and a wrong value is an error that names
// the file and the key. The object must outlive it.
class ConfigFields {
 public:
  // `defaults` is the text of a JSON object, with values for keys that are absent.
  ConfigFields(const Json& object, std::string_view file, std::string_view defaults = {});

  const Json& json() const { return *object_; }
  // Whether the object itself has the key.
  bool given(const char* key) const;
  // Whether the object has the key with a null, which for a few keys means "none" and not the default.
  bool is_null(const char* key) const;
  const Json* find(const char* key) const;

  int size(const char* key, int most, std::optional<int> fallback = {}, int least = 1) const;
  double positive(const char* key, std::optional<double> fallback = {}) const;
  bool flag(const char* key, bool fallback) const;
  std::string text(const char* key, const std::string& fallback) const;
  // Empty if it is absent.
  ConfigFields object(const char* key) const;
  // One number or a list of them.
  std::vector<int> indices(const char* key) const;

  // Gives `out` the default of each key that the object lacks altogether.
  void add_defaults(Json& out) const;

  void require_text(const char* key, const std::string& wanted) const;
  void require_flag(const char* key, bool wanted) const;
  [[noreturn]] void refuse(const char* key, std::string_view wanted) const;

 private:
  const Json* object_;
  std::string_view file_;
  std::shared_ptr<const Json> defaults_;
};

// The object that holds the text model's fields: text_config if there is one, else the whole.
const Json& text_fields(const Json& config);
Json& text_fields(Json& config);

}  // namespace bitsmith
