#include "chunks/checkpoint/manifest.h"

#include <algorithm>
#include <filesystem>

#include "chunks/checkpoint/checksum.h"
#include "runtime/io/safetensors.h"

namespace spillway {
namespace {

bool stays_inside(const std::filesystem::path& name) {
  return !name.empty() && name.is_relative() && std::ranges::count(name, std::filesystem::path("..")) == 0;
}

bool lies_in(const SavedPiece& saved, const SavedFile& file) {
  return saved.position >= file.head_bytes && saved.held.bytes() <= file.bytes - saved.position &&
         std::ssize(saved.checksums) == ceil_div(saved.held.bytes(), kChecksumBlockBytes);
}

}  // namespace

std::string_view name_of(Field field) {
  constexpr std::array<std::string_view, 4> kNames = {"weight", "exp_avg", "exp_avg_sq", "gradient"};
  return kNames[static_cast<int>(field)];
}

void Manifest::check_whole(const std::string& origin) const {
  const auto require = [&](bool holds, std::string_view name, std::string_view fault) {
    if (!holds) throw DamagedCheckpoint(fmt::format("{}: {} {}", origin, name, fault));
  };
  std::map<std::string, const SavedFile*> files_by_name;
  for (const SavedFile& file : files) {
    require(stays_inside(file.name), file.name, "is no file within the checkpoint");
    require(files_by_name.emplace(file.name, &file).second, file.name, "is listed twice");
  }

  struct Cover {
    const Shape* shape = nullptr;
    std::map<Field, std::vector<Piece>> fields;
  };
  std::map<std::string, Cover> covers;
  for (const TensorInfo& tensor : tensors) {
    require(stored_bytes("F32", tensor.shape).has_value(), tensor.name, "has an impossible shape");
    require(covers.emplace(tensor.name, Cover{&tensor.shape, {{Field::kWeight, {}}}}).second, tensor.name,
            "is listed twice");
  }
  for (const SavedPiece& saved : pieces) {
    const std::string& name = saved.held.tensor;
    const auto cover = covers.find(name);
    const auto file = files_by_name.find(saved.file);
    require(cover != covers.end() && saved.held.piece.fits(*cover->second.shape), name, "has a piece outside it");
    require(file != files_by_name.end() && lies_in(saved, *file->second), name, "has a piece outside its file");
    cover->second.fields[saved.held.field].push_back(saved.held.piece);
  }
  for (const auto& [name, cover] : covers) {
    require(cover.fields.contains(Field::kFirstMoment) == cover.fields.contains(Field::kSecondMoment), name,
            "has one moment without the other");
    for (const auto& [field, cut] : cover.fields) {
      require(covers_once(*cover.shape, cut), name,
              fmt::format("has pieces of its {} that overlap or leave a gap", name_of(field)));
    }
  }
}

}  // namespace spillway
