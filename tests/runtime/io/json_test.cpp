#include "runtime/io/json.h"

#include "tests/runtime/io/refusal.h"

namespace spillway::test {
namespace {

Json parse(std::string_view text) { return Json::parse(text, "a.json"); }

TEST(Json, TellsAbsentFromNull) {
  const Json json = parse("\xef\xbb\xbf{\"a\": null,\r\n \"b\": {\"c\": 3}}");
  EXPECT_TRUE(json["a"].exists());
  EXPECT_FALSE(json["a"].is_set());
  EXPECT_FALSE(json["z"]["y"].exists());
  EXPECT_EQ(json["b"]["c"].integer(3, 3), 3);
}

TEST(Json, NamesTheFileTheKeyAndTheValue) {
  const Json json = parse(R"({"a": {"b": [1, "two"]}, "huge": 18446744073709551615, "half": 0.5})");
  EXPECT_THAT([&] { json["a"]["b"].items(2)[1].number(); }, IsRefused("a.json: a.b[1] is \"two\"", "number"));
  EXPECT_THAT([&] { json["a"]["b"].items(1); }, IsRefused("a.b is", "at most 1"));
  EXPECT_THAT([&] { json["huge"].integer(-5, 5); }, IsRefused("huge is 18446744073709551615"));
  EXPECT_THAT([&] { json["half"].integer(0, 5); }, IsRefused("half is 0.5", "whole number"));
  EXPECT_THAT([&] { json["none"].text(); }, IsRefused("none is missing"));
  EXPECT_THAT([&] { json["half"]["x"]; }, IsRefused("half is 0.5", "object"));
}

TEST(Json, RefusesBrokenTextWithItsLine) {
  EXPECT_THAT([] { parse("{\n\"a\": 1,\n}"); }, IsRefused("a.json", "line 3"));
  EXPECT_THAT([] { parse(""); }, IsRefused("a.json is not valid JSON"));
  EXPECT_THAT([] { parse("[1e999]"); }, IsRefused("a.json is not valid JSON"));
  EXPECT_THAT([] { parse("\xff\xfe{"); }, IsRefused("UTF-16"));
}

TEST(Json, HoldsToItsLimits) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_NO_THROW(parse(nested(kMaxJsonDepth)));
  EXPECT_THAT([&] { parse(nested(kMaxJsonDepth + 1)); }, IsRefused("nested", "64"));
  EXPECT_EQ(parse("\"\\\"" + nested(100) + "\"").text(), "\"" + nested(100));
  EXPECT_THAT([] { parse("[" + std::string(kMaxJsonValues, ',')); }, IsRefused("8000000 values"));
}

}  // namespace
}  // namespace spillway::test
