#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "base/error.hpp"

namespace ingot {

/// Bounds the recursion of all that walks a document.
inline constexpr int kMaxJsonDepth = 256;

class JsonDocument;

/// A value inside a JsonDocument, which must outlive it. Asking for a type that the value does not have throws
/// Fault::package with the value's place, such as "plan.entries[0].name". Keeps the JSON library out of other files.
class Json {
public:
  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_bool() const;
  [[nodiscard]] bool is_integer() const;
  [[nodiscard]] bool is_number() const;
  [[nodiscard]] bool is_string() const;
  [[nodiscard]] bool is_array() const;

  [[nodiscard]] bool boolean() const;
  [[nodiscard]] std::int64_t integer(std::int64_t min = std::numeric_limits<std::int64_t>::min(),
                                     std::int64_t max = std::numeric_limits<std::int64_t>::max()) const;
  /// An integer from 0 to 2^31 - 1.
  [[nodiscard]] std::uint32_t index() const;
  /// A number, or one of "inf", "-inf" and "nan".
  [[nodiscard]] double real() const;
  [[nodiscard]] const std::string& string() const;

  /// An array's elements, of which there must be from `min` to `max`.
  [[nodiscard]] std::vector<Json> items(std::size_t min = 0, std::size_t max = SIZE_MAX) const;
  /// The results of `read` on each of items().
  template <class Read> auto map(Read read, std::size_t min = 0, std::size_t max = SIZE_MAX) const {
    const std::vector<Json> elements = items(min, max);
    std::vector<decltype(read(*this))> results;
    results.reserve(elements.size());
    for (const Json& element : elements) {
      results.push_back(read(element));
    }
    return results;
  }

  /// An object's members, ordered by key.
  [[nodiscard]] std::vector<std::pair<std::string_view, Json>> members() const;
  /// A member that must be present, but may be null.
  [[nodiscard]] Json at(std::string_view key) const;
  /// A member, unless it is absent or null.
  [[nodiscard]] std::optional<Json> find(std::string_view key) const;
  [[nodiscard]] bool has(std::string_view key) const;
  /// False when the member is absent or null.
  [[nodiscard]] bool flag(std::string_view key) const;
  /// Empty when the member is absent or null.
  [[nodiscard]] std::string text(std::string_view key) const;

  [[nodiscard]] std::string dump() const;

  template <class... Parts> [[noreturn]] void reject(const Parts&... parts) const {
    fail(Fault::package, place(), ": ", parts...);
  }

private:
  friend class JsonDocument;
  Json(const JsonDocument* document, const nlohmann::json* value) : document_(document), value_(value) {}
  [[nodiscard]] std::string place() const;
  void expect(bool holds, std::string_view what) const;

  const JsonDocument* document_;
  const nlohmann::json* value_;
};

class JsonDocument {
public:
  /// Throws Fault::package for text that is not JSON, or is nested too deeply. Messages start with `name`.
  JsonDocument(std::string_view text, std::string name);
  JsonDocument(const JsonDocument&) = delete;
  JsonDocument& operator=(const JsonDocument&) = delete;
  ~JsonDocument();

  [[nodiscard]] Json root() const { return {this, root_.get()}; }

private:
  friend class Json;
  std::string name_;
  std::unique_ptr<nlohmann::json> root_;
};

/// `text` as a JSON string. Throws Fault::argument when it is not UTF-8.
std::string json_quote(std::string_view text);

} // namespace ingot
