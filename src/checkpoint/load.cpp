// A load stages all that this rank needs in host memory, and applies it once every rank has done
// so.
#include <algorithm>
#include <map>
#include <optional>

#include "src/checkpoint/checkpoint.hpp"
#include "src/checkpoint/data_file.hpp"
#include "src/checkpoint/manifest.hpp"

namespace muon::checkpoint {
namespace {

constexpr int64_t kReadBytes = 256 * kChunkBytes;

// The future contents of one region of one tensor, dense and in the tensor's type.
struct Staged {
  const Param* param = nullptr;
  const Tensor* tensor = nullptr;
  size_t region = 0;
  std::vector<std::byte> bytes;

  [[nodiscard]] const Region& where() const { return param->regions[region]; }
  [[nodiscard]] const Block& block() const { return tensor->blocks[region]; }
};

// The part of a saved piece that goes into staged[target].
struct Need {
  size_t target = 0;
  const Region* piece = nullptr;
  Region overlap;
};

// Joins ascending runs of a stored tensor into reads, wherever no whole chunk lies between them.
class RunReader {
 public:
  RunReader(DataFileReader& file, StoredTensor stored, Staged& target)
      : file_(file), stored_(stored), target_(target) {}

  // Offsets and `count` are in elements.
  void add(int64_t source, int64_t target, int64_t count) {
    const int64_t size = size_of(stored_.dtype);
    for (int64_t done = 0; done < count; done += kReadBytes / size) {
      const Run run{.begin = stored_.offset + (source + done) * size,
                    .bytes = std::min((count - done) * size, kReadBytes),
                    .target = target + done};
      if (!runs_.empty() && !joins(run)) flush();
      runs_.push_back(run);
    }
  }

  void flush() {
    const int64_t begin = runs_.front().begin;
    const std::byte* bytes = file_.read(begin, runs_.back().end() - begin);
    const Dtype dtype = target_.tensor->dtype;
    for (const Run& run : runs_) {
      convert(target_.bytes.data() + run.target * size_of(dtype), dtype, bytes + run.begin - begin,
              stored_.dtype, run.bytes / size_of(stored_.dtype));
    }
    runs_.clear();
  }

 private:
  struct Run {
    int64_t begin = 0;
    int64_t bytes = 0;
    int64_t target = 0;

    [[nodiscard]] int64_t end() const { return begin + bytes; }
  };

  [[nodiscard]] bool joins(const Run& run) const {
    return run.begin / kChunkBytes <= (runs_.back().end() - 1) / kChunkBytes + 1 &&
           run.end() - runs_.front().begin <= kReadBytes;
  }

  DataFileReader& file_;
  StoredTensor stored_;
  Staged& target_;
  std::vector<Run> runs_;
};

void read_overlap(DataFileReader& file, const std::string& key, const Need& need, Staged& target) {
  const Region& piece = *need.piece;
  const Region& held = target.where();
  const Index& extent = need.overlap.extent;
  // Trailing dimensions form one run for as long as the later ones are whole on both sides.
  size_t outer = extent.size();
  int64_t run = 1;
  while (outer > 0) {
    run *= extent[--outer];
    if (extent[outer] != piece.extent[outer] || extent[outer] != held.extent[outer]) break;
  }
  const Index piece_strides = dense_strides(piece.extent);
  const Index held_strides = dense_strides(held.extent);
  RunReader reader(file, file.find(key, piece.extent), target);
  for_each_offset(
      std::span(extent).first(outer), piece_strides, held_strides,
      [&](int64_t source, int64_t offset) { reader.add(source, offset, run); },
      offset_within(piece, need.overlap, piece_strides),
      offset_within(held, need.overlap, held_strides));
  reader.flush();
}

bool has_role(const ParamRecord& record, const std::string& role) {
  return std::ranges::find(record.roles, role) != record.roles.end();
}

const ParamRecord& find_record(const Manifest& manifest, const Param& param) {
  const auto found = manifest.params.find(param.name);
  if (found == manifest.params.end()) {
    refuse(param.name, ": the checkpoint has no parameter of this name",
           manifest.params.empty() ? "" : "; its names are like " + manifest.params.begin()->first);
  }
  const ParamRecord& record = found->second;
  if (record.shape != param.shape) {
    refuse(param.name, ": its shape is ", param.shape, ", but it was saved with ", record.shape);
  }
  if (record.algorithm != param.algorithm) {
    refuse(param.name, ": it uses ", param.algorithm, ", but its state was saved by ",
           record.algorithm, "; put it in a group of that kind");
  }
  for (const Tensor& tensor : param.tensors) {
    if (tensor.optional || has_role(record, tensor.role)) continue;
    refuse(param.name, ": the checkpoint was saved without its ", tensor.role);
  }
  return record;
}

class Loader {
 public:
  explicit Loader(const Request& request) : request_(request), transfer_(request.device_copy) {}

  // Reads and checks everything, and changes nothing. Gives the checkpoint's id.
  std::string stage() {
    const Folder folder(request_.path);
    const Manifest manifest = about(kManifestName, [&] {
      const std::optional<std::string> text = read_manifest_text(folder);
      if (!text) fail(MUON_ERROR_IO, "there is no such file, so no save has finished here");
      return parse_manifest(*text);
    });
    Needs needs;
    for (const Param& param : request_.params) plan(param, find_record(manifest, param), needs);
    for (const auto& entry : needs) {
      const FileRecord& file = manifest.files[entry.first];
      about(file.name, [&] { read(folder, file, entry.second); });
    }
    return manifest.id;
  }

  // Allocates nothing, so only a failing device can stop it halfway.
  std::vector<int64_t> apply() {
    for (const Staged& staged : staged_) {
      transfer_.write(staged.block(), staged.where().extent, staged.tensor->dtype,
                      staged.bytes.data());
    }
    return std::move(steps_);
  }

 private:
  // By file, so that one is open at a time, and only if it holds something for this rank.
  using Needs = std::map<int64_t, std::vector<Need>>;

  void plan(const Param& param, const ParamRecord& record, Needs& needs) {
    steps_.push_back(record.steps);
    for (size_t region = 0; region < param.regions.size(); ++region) {
      const Region& held = param.regions[region];
      std::vector<size_t> targets;
      for (const Tensor& tensor : param.tensors) {
        if (has_role(record, tensor.role)) targets.push_back(staged_.size());
        staged_.push_back({&param, &tensor, region,
                           std::vector<std::byte>(volume(held.extent) * size_of(tensor.dtype))});
        transfer_.reserve(tensor.blocks[region], held.extent, tensor.dtype);
      }
      for (const Piece& piece : record.pieces) {
        const std::optional<Region> overlap = intersect(piece.region, held);
        if (!overlap) continue;
        for (const size_t target : targets) {
          needs[piece.file].push_back({target, &piece.region, *overlap});
        }
      }
    }
  }

  void read(const Folder& folder, const FileRecord& record, const std::vector<Need>& needs) {
    DataFileReader file(folder, record);
    for (const Need& need : needs) {
      Staged& target = staged_[need.target];
      const std::string key = tensor_key(target.param->name, target.tensor->role, *need.piece);
      about(key, [&] { read_overlap(file, key, need, target); });
    }
  }

  const Request& request_;
  Transfer transfer_;
  std::vector<Staged> staged_;
  std::vector<int64_t> steps_;
};

}  // namespace

std::vector<int64_t> load(const Request& request, const Peers& peers) {
  Loader loader(request);
  about(concat("cannot load ", request.path), [&] {
    const std::vector<std::string> ids = peers.together([&] { return loader.stage(); });
    for (size_t rank = 0; rank < ids.size(); ++rank) {
      if (ids[rank] == ids[0]) continue;
      fail(MUON_ERROR_MISMATCH, "ranks 0 and ", rank,
           " found different checkpoints; all ranks must name one folder");
    }
  });
  return loader.apply();
}

}  // namespace muon::checkpoint
