#pragma once

// HTTP/1.1 on one connection. Boost.Beast parses it, and only http.cpp includes that.

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "serve/budget.hpp"
#include "serve/settings.hpp"

namespace ingot::serve {

/// A client's bytes, in both directions.
class Transport {
public:
  using Deadline = std::chrono::steady_clock::time_point;

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Waits between requests. False if the connection should end instead.
  virtual bool await_request(Deadline deadline) = 0;
  /// How many bytes came: 0 when the client has gone, and nothing when the time is up.
  virtual std::optional<std::size_t> read(std::span<char> to, Deadline deadline) = 0;
  /// False if the client has gone, or the time is up.
  virtual bool write(std::span<const std::string_view> parts, Deadline deadline) = 0;
  /// Whether the server would rather not have another request.
  [[nodiscard]] virtual bool closing() const = 0;
  /// The client's address, for the log.
  [[nodiscard]] virtual std::string_view peer() const = 0;
};

struct HttpRequest {
  std::string_view method;
  std::string_view target;
  std::string_view body;
  std::optional<std::string_view> json_length; ///< the header Inference-Header-Content-Length
  Share& share;
};

struct HttpResponse {
  std::string text;
  std::vector<std::string> binary; ///< follows the text, whose length then goes into a header
  std::string_view content_type = "application/json";
};

/// What all connections share.
struct Site {
  const Settings& settings;
  /// What it throws becomes the answer.
  std::function<HttpResponse(const HttpRequest&)> handle;
  Budget budget{settings.max_buffered};
  std::array<std::atomic<std::uint64_t>, 600> responses{}; ///< by status; 499 counts clients that left before theirs
  std::atomic<std::size_t> connections = 0;
};

/// Answers requests until the connection should end.
void converse(Transport& transport, Site& site);

/// Counts and logs a refusal of what `request` describes, and returns the bytes that tell it and end the connection.
std::string final_refusal(Site& site, std::string_view request, const Refusal& refusal);

/// Any bytes as a JSON string.
std::string json_text(std::string_view text);

} // namespace ingot::serve
