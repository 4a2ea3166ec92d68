#include "src/checkpoint/json.hpp"
#include "tests/checkpoint/suite.hpp"

namespace muon::test {
namespace {

using checkpoint::Json;

// The values are those of the reference implementation, libxxhash.
TEST(Format, TheChecksumIsXxh64) {
  std::vector<std::byte> bytes(4096);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i * 7 % 251);
  const auto sum = [&](size_t length, uint64_t seed) {
    return checkpoint::to_hex(checkpoint::checksum(std::span(bytes).first(length), seed));
  };
  EXPECT_EQ(sum(0, 0), "ef46db3751d8e999");
  EXPECT_EQ(sum(3, 0), "9ff70a635a6209ab");
  EXPECT_EQ(sum(31, 5), "ef72447778be814f");
  EXPECT_EQ(sum(32, 0), "91b0cb0931a8c629");
  EXPECT_EQ(sum(111, 77), "d348427ac244f3ee");
  EXPECT_EQ(sum(4096, 123456789012345), "925e76394e9ee342");
}

TEST(Format, JsonStringsAreDecoded) {
  EXPECT_EQ(Json::parse(R"( "a\"\\\/\b\f\n\r\t\u0041\u00e9\u91cd\ud83d\ude42é" )").string(),
            "a\"\\/\b\f\n\r\tAé重🙂é");
}

TEST(Format, InvalidJsonIsRefused) {
  for (const char* text : {"",           "{",           "[1,]",
                           "{\"a\":1,}", "{a:1}",       "[1 2]",
                           "01",         "1.",          "-",
                           "1e",         "+1",          "nul",
                           "NaN",        "{} {}",       "\"a",
                           "\"\n\"",     "\"\\x\"",     "\"\\u12\"",
                           "\"\xff\"",   "\"\\ud800\"", "\"\\udc00\\udc00\"",
                           "\"\\u-123\""}) {
    EXPECT_THROW(Json::parse(text), Error) << text;
  }
  EXPECT_THROW(Json::parse(std::string(1000000, '[')), Error);
  EXPECT_THROW(Json::parse(std::string("[]\0", 3)), Error);
  EXPECT_THROW((void)Json::parse(R"({"a": 1, "\u0061": 2})").object(), Error);
}

TEST(Format, IntegersAreWholeAndInRange) {
  EXPECT_EQ(Json::parse("9223372036854775807").integer(), INT64_MAX);
  for (const char* text : {"9223372036854775808", "-1", "1.0", "1e3", "\"1\"", "[1]", "null"}) {
    EXPECT_THROW((void)Json::parse(text).integer(), Error) << text;
  }
  EXPECT_THROW((void)Json::parse("[1, 2, 3]").integers(2, 9), Error);
}

}  // namespace
}  // namespace muon::test
