#include <cstring>

#include "api/boundary.hpp"
#include "base/json.hpp"
#include "fuzz/targets.hpp"
#include "serve/service.hpp"

namespace ingot::fuzz {
namespace {

/// Gives its bytes a few at a time, and checks each response.
class Recording final : public serve::Transport {
public:
  explicit Recording(std::string_view bytes) : left_(bytes), piece_(1 + (bytes.size() % 61)) {}

  bool await_request(Deadline /*deadline*/) override { return !left_.empty(); }
  std::optional<std::size_t> read(std::span<char> to, Deadline /*deadline*/) override {
    const std::size_t count = left_.copy(to.data(), std::min(to.size(), piece_ *= piece_ < 4096 ? 2 : 1));
    left_.remove_prefix(count);
    return count;
  }
  bool write(std::span<const std::string_view> parts, Deadline /*deadline*/) override {
    if (parts[0].starts_with("HTTP/1.1 500")) {
      throw std::logic_error(concat("a request made the server fail: ", parts.back()));
    }
    if (parts.size() > 1 && parts[0].find("text/plain") == std::string_view::npos) {
      const JsonDocument valid(parts[1], "the response");
    }
    succeeded = parts[0].starts_with("HTTP/1.1 200");
    return true;
  }
  [[nodiscard]] bool closing() const override { return false; }
  [[nodiscard]] std::string_view peer() const override { return "fuzzer"; }

  bool succeeded = false;

private:
  std::string_view left_;
  std::size_t piece_;
};

struct Server {
  serve::Settings settings{.max_body = 1 << 16, .max_buffered = 1 << 20, .max_sequences = 2};
  serve::Repository repository{{"m.ingot"},
                               [](const std::string&) {
                                 return Model(INGOT_TEST_FOLDER "/packages/version-1-batching.ingot",
                                              {.device = "cpu"});
                               },
                               {},
                               true};
  serve::Service service{settings, repository};
};

std::string posted(std::string_view model, std::string_view body, std::size_t json) {
  return concat("POST /v2/models/", model, "/infer HTTP/1.1\r\nContent-Length: ", body.size(),
                "\r\nInference-Header-Content-Length: ", json, "\r\n\r\n", body);
}

} // namespace

bool http(Bytes input) {
  static Server server;
  Recording recording({reinterpret_cast<const char*>(input.data()), input.size()});
  converse(recording, server.service.site());
  if (server.service.site().budget.used != 0) {
    throw std::logic_error("a request has kept some of the budget");
  }
  return recording.succeeded;
}

bool inference(Bytes input) {
  const std::string_view text(reinterpret_cast<const char*>(input.data()), input.size());
  const std::size_t json = std::min(text.find('\n'), text.size());
  const std::string body = concat(text.substr(0, json), text.substr(std::min(json + 1, text.size())));
  const std::string request = posted(text.find("offsets") != std::string_view::npos ? "m.bags" : "m", body, json);
  return http(std::as_bytes(std::span(request)));
}

std::vector<std::string> request_seeds(std::string_view target) {
  const std::string padded =
      R"({"id":"a","inputs":[{"name":"ids","datatype":"INT64","shape":[2,2],"data":[[1,2],[3,4]]},)"
      R"({"data":[1,1,1,0],"datatype":"INT64","name":"mask","shape":[2,2]}],)"
      R"("outputs":[{"name":"pooled","parameters":{"binary_data":true}},{"name":"states"}]})";
  const std::string jagged = R"({"parameters":{"binary_data_output":true,"sequence_id":"0123456789abcdef"},"inputs":[)"
                             R"({"name":"items","datatype":"INT32","shape":[2],"parameters":{"binary_data_size":8}},)"
                             R"({"name":"offsets","datatype":"INT32","shape":[3],"data":[0,1,2]},)"
                             R"({"name":"scale","datatype":"FP32","shape":[],"data":["-Infinity"]}]})";
  const std::string items("\1\0\0\0\2\0\0\0", 8);
  if (target == "inference") {
    return {padded, concat(jagged, '\n', items)};
  }
  return {posted("m", padded, padded.size()) + "GET /metrics HTTP/1.1\r\n\r\n",
          posted("m%2Ebags/versions/1", jagged + items, jagged.size()),
          "HEAD /v2/models/m/ready?a=b HTTP/1.0\r\nConnection: keep-alive\r\n\r\nGET /v2/models/m HTTP/1.1\r\n\r\n",
          concat("POST /v2/models/m/infer HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n",
                 std::hex, padded.size(), ";a=b\r\n", padded, "\r\n0\r\nTrailer: c\r\n\r\n")};
}

} // namespace ingot::fuzz
