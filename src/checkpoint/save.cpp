// A save writes new files beside the old ones, and then replaces the manifest in one rename.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <numeric>
#include <optional>
#include <random>

#include "src/base/hash.hpp"
#include "src/base/numbers.hpp"
#include "src/checkpoint/checkpoint.hpp"
#include "src/checkpoint/checksum.hpp"
#include "src/checkpoint/data_file.hpp"
#include "src/checkpoint/json.hpp"
#include "src/checkpoint/manifest.hpp"

namespace muon::checkpoint {
namespace {

// Replicas cut a box between them only into parts of about this many elements or more.
constexpr int64_t kPieceElements = int64_t{1} << 18;

// A piece that this rank writes.
struct Assignment {
  size_t param = 0;
  size_t box = 0;  // Which of the parameter's boxes it is part of.
  Box piece;
};

// Cuts along the first dimension that is long enough, which keeps the pieces' rows long.
std::vector<Box> cut(const Box& box, int64_t replicas) {
  const int64_t wanted = std::min(replicas, box.elements() / kPieceElements);
  if (wanted < 2) return {box};
  const std::span<const int64_t> sizes = box.sizes();
  auto side = std::ranges::find_if(sizes, [&](int64_t size) { return size >= wanted; });
  if (side == sizes.end()) side = std::ranges::max_element(sizes);
  const auto dim = side - sizes.begin();
  const int64_t count = std::min(wanted, *side);
  std::vector<Box> parts(count, box);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = *side * i / count;
    parts[i].origin[dim] += begin;
    parts[i].extent[dim] = *side * (i + 1) / count - begin;
  }
  return parts;
}

// Each piece goes to the replica that has the least to write so far. Loads are kept for each set of
// replicas, whose members all see the same pieces, and so agree without communication.
std::vector<Assignment> assign_pieces(const std::vector<HeldParam>& params, int32_t rank) {
  std::map<std::vector<int32_t>, std::vector<int64_t>> loads_by_replicas;
  std::vector<Assignment> assignments;
  for (size_t index = 0; index < params.size(); ++index) {
    const HeldParam& param = params[index];
    std::vector<int64_t>& loads = loads_by_replicas[param.replicas];
    loads.resize(param.replicas.size());
    std::map<Box, size_t> in_order;
    for (size_t box = 0; box < param.boxes.size(); ++box) {
      in_order[param.boxes[box]] = box;
    }
    for (const auto& [whole, box] : in_order) {
      for (const Box& piece : cut(whole, count_of(loads))) {
        const auto least = std::ranges::min_element(loads);
        *least += piece.elements() * count_of(param.tensors);
        if (param.replicas[least - loads.begin()] != rank) continue;
        assignments.push_back({.param = index, .box = box, .piece = piece});
      }
    }
  }
  return assignments;
}

FileRecord write_pieces(const Call& call, const std::vector<Assignment>& assignments,
                        const std::string& name) {
  DenseCopier copier(call.device_copy);
  std::vector<OutputTensor> outputs;
  for (const Assignment& assignment : assignments) {
    const HeldParam& param = call.params[assignment.param];
    for (const HeldTensor& tensor : param.tensors) {
      const auto bytes = [&] {
        StridedData block = tensor.blocks[assignment.box];
        block.data += offset_within(param.boxes[assignment.box], assignment.piece, block.strides) *
                      size_of(tensor.dtype);
        return copier.read(block, assignment.piece.sizes(), tensor.dtype);
      };
      outputs.push_back(
          {.key = tensor_key(param.name, tensor.role, assignment.piece),
           .dtype = tensor.dtype,
           .shape = {assignment.piece.sizes().begin(), assignment.piece.sizes().end()},
           .bytes = bytes});
    }
  }
  const Folder folder(call.path);
  FileRecord record =
      about(name, [&] { return write_data_file(folder, name, std::move(outputs)); });
  folder.sync();
  return record;
}

// The parameters' indices, with those of one shape together.
std::vector<size_t> by_shape(const std::vector<HeldParam>& params) {
  std::vector<size_t> order(params.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](size_t index) -> const Shape& { return params[index].shape; });
  return order;
}

// Every rank receives every report, so one does not list each parameter. Its items are [origin,
// extent, first, step, count]: one piece, of `count` parameters at even steps in the order of
// by_shape().
std::string list_pieces(const std::vector<HeldParam>& params,
                        const std::vector<Assignment>& assignments) {
  std::vector<int64_t> place_of(params.size());
  int64_t next = 0;
  for (const size_t index : by_shape(params)) place_of[index] = next++;
  std::map<Box, std::vector<int64_t>> places_by_piece;
  for (const Assignment& assignment : assignments)
    places_by_piece[assignment.piece].push_back(place_of[assignment.param]);

  std::vector<std::string> items;
  for (auto& [piece, places] : places_by_piece) {
    std::ranges::sort(places);
    for (size_t begin = 0, end = 1; begin < places.size(); begin = end++) {
      const int64_t step = end < places.size() ? places[end] - places[begin] : 1;
      while (end < places.size() && places[end] - places[end - 1] == step) ++end;
      items.push_back(concat("[", piece.start(), ",", piece.sizes(), ",", places[begin], ",", step,
                             ",", end - begin, "]"));
    }
  }
  return join(items, ",", std::identity());
}

// Writes this rank's file, and tells rank 0 of it: [bytes, checksum, [pieces...]]. A rank with
// nothing to write makes no file, and says nothing.
std::string write_and_report(const Call& call, int32_t rank, const std::string& id) {
  const std::vector<Assignment> assignments = assign_pieces(call.params, rank);
  if (assignments.empty()) return "";
  const FileRecord file = write_pieces(call, assignments, data_file_name(id, rank));
  return concat("[", file.bytes, ",", json_string(file.header_checksum), ",[",
                list_pieces(call.params, assignments), "]]");
}

Manifest assemble(const std::vector<HeldParam>& params, const std::string& id,
                  const std::vector<std::string>& reports) {
  Manifest manifest{.id = id};
  std::vector<ParamRecord*> records;
  for (const size_t index : by_shape(params)) {
    const HeldParam& param = params[index];
    ParamRecord& record = manifest.params[param.name];
    record = {.shape = param.shape, .algorithm = param.algorithm, .steps = param.steps};
    for (const HeldTensor& tensor : param.tensors) record.roles.push_back(tensor.role);
    records.push_back(&record);
  }
  for (int32_t rank = 0; rank < count_of(reports); ++rank) {
    if (reports[rank].empty()) continue;
    const std::vector<Json> report = Json::parse(reports[rank]).items(3);
    for (const Json& item : report.at(2).items(SIZE_MAX)) {
      const std::vector<Json> fields = item.items(5);
      const SavedBox piece{.file = count_of(manifest.files),
                           .box = box_of(fields.at(0).integers(MUON_MAX_DIMS, kMaxElements),
                                         fields.at(1).integers(MUON_MAX_DIMS, kMaxElements))};
      const int64_t step = fields.at(3).integer();
      for (int64_t left = fields.at(4).integer(), place = fields.at(2).integer(); left > 0;
           --left, place += step)
        records.at(place)->pieces.push_back(piece);
    }
    manifest.files.push_back({data_file_name(id, rank), report[0].integer(), report[1].string()});
  }
  for (const auto& entry : manifest.params) about(entry.first, [&] { check_pieces(entry.second); });
  return manifest;
}

// Random, so that the stragglers of a killed job cannot write into a later save.
std::string new_id() {
  std::random_device entropy;
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  return to_hex(Hash().add(entropy(), entropy(), now, ::getpid()).value());
}

// Rank 0's part of a save.
class Committer {
 public:
  Committer(const std::string& path, Log log) : folder_(path), log_(log) { folder_.lock(); }

  void commit(const Manifest& manifest) const {
    for (const FileRecord& file : manifest.files) check_visible(file);
    const std::string draft = draft_name(manifest.id);
    const std::string text = to_text(manifest);
    about(draft, [&] {
      OutputFile file = folder_.create(draft);
      file.write(std::as_bytes(std::span(text)));
      file.finish();
      folder_.rename(draft, kManifestName);
    });
    about("the new checkpoint is in place, but may not survive a power cut",
          [&] { folder_.sync(); });
  }

  // Removes the files of every save but the one that the manifest names. A failure only leaves
  // files for the next sweep; so does a manifest that cannot be read.
  void sweep() const {
    try {
      const std::optional<std::string> text = read_manifest_text(folder_);
      const std::string kept = text ? parse_manifest_id(*text) : "";
      std::vector<std::string> stale = folder_.names();
      std::erase_if(stale, [&](const std::string& name) {
        return id_in_name(name).empty() || id_in_name(name) == kept;
      });
      // Until the manifest's rename is on the disk, a power cut could bring back the older one.
      if (!stale.empty()) folder_.sync();
      for (const std::string& name : stale) remove(name);
    } catch (const std::exception& error) {
      log_.write(MUON_LOG_WARNING, "old checkpoint files were kept: ", error.what());
    }
  }

 private:
  void check_visible(const FileRecord& record) const {
    const auto file = about(record.name, [&] { return folder_.open(record.name); });
    if (file && file->size() == record.bytes) return;
    fail(MUON_ERROR_IO, "cannot see the file ", record.name,
         " as its rank wrote it; all ranks must name one folder, on a file system that they share");
  }

  void remove(const std::string& name) const {
    try {
      folder_.remove(name);
    } catch (const Error& error) {
      log_.write(MUON_LOG_WARNING, "the old checkpoint file ", name, " was kept: ", error.what());
    }
  }

  Folder folder_;
  Log log_;
};

void save_together(const Call& call, const Peers& peers) {
  std::optional<Committer> committer;
  const std::string id = peers.together([&]() -> std::string {
    if (peers.rank != 0) return "";
    Folder::make(call.path);
    // What killed saves left may be the very thing that fills the disk.
    committer.emplace(call.path, call.log).sweep();
    return new_id();
  })[0];

  std::exception_ptr failure;
  std::vector<std::string> reports;
  try {
    reports = peers.together([&] { return write_and_report(call, peers.rank, id); });
  } catch (const Error&) {
    failure = std::current_exception();
  }
  const auto conclude = [&]() -> std::string {
    if (!committer) return "";
    std::exception_ptr refusal;
    try {
      if (!failure) committer->commit(assemble(call.params, id, reports));
    } catch (...) {
      refusal = std::current_exception();
    }
    committer->sweep();
    committer.reset();
    if (refusal) std::rethrow_exception(refusal);
    return "";
  };
  // No rank returns before the folder is tidy and unlocked. The first error is the one to report.
  try {
    peers.together(conclude);
  } catch (const Error&) {
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

void save(const Call& call, const Peers& peers) {
  about(concat("cannot save to ", call.path), [&] { save_together(call, peers); });
}

}  // namespace muon::checkpoint
