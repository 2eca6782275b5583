#include "serve/http.hpp"

#include <boost/beast/http/message.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/status.hpp>

#include <cstring>

#include "base/json.hpp"
#include "base/text.hpp"
#include "serve/log.hpp"

namespace ingot::serve {
namespace {

namespace http = boost::beast::http;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kMaxHeader = 16 << 10;
constexpr std::size_t kBuffer = 32 << 10;
constexpr std::size_t kLongestMessage = 2000;
constexpr int kClientLeft = 499;
constexpr const char* kJsonLength = "Inference-Header-Content-Length";

/// A body whose memory counts against the budget as it arrives.
struct CountedBody {
  struct value_type {
    std::string bytes;
    Share* share = nullptr;
    std::size_t most = 0;
  };

  class reader {
  public:
    template <class Header> reader(Header& /*header*/, value_type& body) : body_(body) {}

    void init(const boost::optional<std::uint64_t>& length, boost::beast::error_code& error) {
      body_.most = length.value_or(body_.most);
      error = {};
    }
    std::size_t put(const boost::asio::const_buffer& bytes, boost::beast::error_code& error) {
      body_.share->grow(body_.bytes, bytes.size(), body_.most);
      body_.bytes.append(static_cast<const char*>(bytes.data()), bytes.size());
      error = {};
      return bytes.size();
    }
    template <class Buffers> std::size_t put(const Buffers& buffers, boost::beast::error_code& error) {
      std::size_t total = 0;
      for (auto at = boost::asio::buffer_sequence_begin(buffers); at != boost::asio::buffer_sequence_end(buffers);
           ++at) {
        total += put(boost::asio::const_buffer(*at), error);
      }
      return total;
    }
    static void finish(boost::beast::error_code& error) { error = {}; }

  private:
    value_type& body_;
  };
};

using Parser = http::request_parser<CountedBody>;

std::string_view view(boost::beast::string_view text) { return {text.data(), text.size()}; }

std::string header_of(int status, const HttpResponse& response, bool keep_alive) {
  std::size_t length = response.text.size();
  for (const std::string& part : response.binary) {
    length += part.size();
  }
  http::response_header<> header;
  const std::string_view type = response.binary.empty() ? response.content_type : "application/octet-stream";
  header.set(http::field::content_type, {type.data(), type.size()});
  header.set(http::field::content_length, std::to_string(length));
  header.set(http::field::connection, keep_alive ? "keep-alive" : "close");
  if (!response.binary.empty()) {
    header.set(kJsonLength, std::to_string(response.text.size()));
  }
  if (status == 429 || status == 503) {
    header.set(http::field::retry_after, "1");
  }
  std::string bytes;
  const http::fields::writer writer(header, 11, static_cast<unsigned>(status));
  for (const boost::asio::const_buffer part : writer.get()) {
    bytes.append(static_cast<const char*>(part.data()), part.size());
  }
  return bytes;
}

HttpResponse noted(Site& site, std::string_view request, const Refusal& refusal) {
  ++site.responses.at(static_cast<std::size_t>(refusal.status()));
  const std::string_view message = std::string_view(refusal.what()).substr(0, kLongestMessage);
  log(concat(request, ": ", refusal.status(), ' ', message));
  return {concat(R"({"error":)", json_text(message), '}')};
}

class Connection {
public:
  Connection(Transport& transport, Site& site) : transport_(transport), site_(site), settings_(site.settings) {}

  void run() {
    for (auto patience = settings_.timeout; begin_ != end_ || transport_.await_request(Clock::now() + patience);
         patience = settings_.idle_timeout) {
      if (!exchange()) {
        return;
      }
    }
  }

private:
  /// One request and its response. Returns whether another may follow.
  bool exchange() {
    Share share(site_.budget);
    Parser parser;
    parser.header_limit(kMaxHeader);
    parser.body_limit(settings_.max_body);
    parser.get().body() = {{}, &share, settings_.max_body};
    const auto& message = parser.get();
    const auto describe = [&] {
      return parser.is_header_done() ? concat(transport_.peer(), ' ', message.method_string().substr(0, 20), ' ',
                                              message.target().substr(0, 200))
                                     : std::string(transport_.peer());
    };
    try {
      if (!receive(parser)) {
        return false;
      }
    } catch (const std::exception&) {
      // The rest of this request can't be told from the next one.
      send(final_refusal(site_, describe(), current_refusal()));
      return false;
    }

    HttpResponse response;
    int status = 200;
    try {
      const auto length = message.find(kJsonLength);
      response = site_.handle({view(message.method_string()), view(message.target()), message.body().bytes,
                               length != message.end() ? std::optional(view(length->value())) : std::nullopt, share});
    } catch (const std::exception&) {
      const Refusal refusal = current_refusal();
      response = noted(site_, describe(), refusal);
      status = refusal.status();
    }
    const bool keep_alive = parser.keep_alive() && !transport_.closing();
    const std::string header = header_of(status, response, keep_alive);
    std::vector<std::string_view> parts{header};
    if (message.method() != http::verb::head) {
      parts.emplace_back(response.text);
      parts.insert(parts.end(), response.binary.begin(), response.binary.end());
    }
    if (!transport_.write(parts, Clock::now() + settings_.timeout)) {
      noted(site_, describe(), {kClientLeft, "the client did not take the response"});
      return false;
    }
    site_.responses[200] += status == 200 ? 1 : 0;
    return keep_alive;
  }

  /// False if the client left before it had begun.
  bool receive(Parser& parser) {
    const Clock::time_point deadline = Clock::now() + settings_.timeout;
    for (bool starved = begin_ == end_; !parser.is_done();) {
      if (starved && !fill(deadline)) {
        if (!parser.got_some()) {
          return false;
        }
        refuse(400, "the connection ended inside a request");
      }
      const bool had_header = parser.is_header_done();
      boost::beast::error_code error;
      begin_ += parser.put(boost::asio::const_buffer(buffer_.data() + begin_, end_ - begin_), error);
      if (error == http::error::body_limit) {
        refuse(413, "the body is over --max-body, which is ", settings_.max_body, " bytes");
      }
      if (error && error != http::error::need_more) {
        refuse(error == http::error::header_limit ? 431 : 400, "the request is not valid HTTP: ", error.message());
      }
      if (!had_header && parser.is_header_done()) {
        examine_header(parser);
      }
      starved = error == http::error::need_more || begin_ == end_;
    }
    return true;
  }

  void examine_header(const Parser& parser) {
    const auto& message = parser.get();
    // A proxy might frame such a request otherwise, and so pass off part of one client's as another's.
    if (message.count(http::field::transfer_encoding) != 0 &&
        (message.count(http::field::transfer_encoding) != 1 || message.count(http::field::content_length) != 0 ||
         !boost::beast::iequals(message[http::field::transfer_encoding], "chunked") || !parser.chunked())) {
      refuse(400, "expected either a Content-Length or the Transfer-Encoding chunked");
    }
    if (const auto coding = message[http::field::content_encoding];
        !coding.empty() && !boost::beast::iequals(coding, "identity")) {
      refuse(415, "the body may not be compressed");
    }
    if (!parser.is_done() && message.version() == 11 &&
        boost::beast::iequals(message[http::field::expect], "100-continue")) {
      send("HTTP/1.1 100 Continue\r\n\r\n");
    }
  }

  bool fill(Clock::time_point deadline) {
    end_ -= begin_;
    std::memmove(buffer_.data(), buffer_.data() + std::exchange(begin_, 0), end_);
    if (end_ == buffer_.size()) {
      refuse(431, "a line of the request is too long");
    }
    const std::optional<std::size_t> count = transport_.read(std::span(buffer_).subspan(end_), deadline);
    if (!count) {
      refuse(408, "the request did not arrive within --timeout");
    }
    end_ += *count;
    return *count != 0;
  }

  void send(std::string_view bytes) { transport_.write({&bytes, 1}, Clock::now() + settings_.timeout); }

  Transport& transport_;
  Site& site_;
  const Settings& settings_;
  std::vector<char> buffer_ = std::vector<char>(kBuffer);
  std::size_t begin_ = 0; ///< this and the next: of what has been read but not parsed
  std::size_t end_ = 0;
};

} // namespace

void converse(Transport& transport, Site& site) { Connection(transport, site).run(); }

std::string final_refusal(Site& site, std::string_view request, const Refusal& refusal) {
  const HttpResponse response = noted(site, request, refusal);
  return header_of(refusal.status(), response, false) + response.text;
}

std::string json_text(std::string_view text) { return json_quote(plain_text(text)); }

} // namespace ingot::serve
