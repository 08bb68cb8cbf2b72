// SPDX-License-Identifier: Apache-2.0
//
// Reads IDX files. Such a file has the bytes 0, 0 and 8, the number of dimensions, a big-endian
// 32-bit size for each dimension, and then the elements.
#include "dataset.hpp"

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <stdexcept>
#include <system_error>

namespace fashion_mnist {
namespace {

namespace fs = std::filesystem;
using Bytes = std::vector<std::uint8_t>;
using std::to_string;

class IdxFile {
 public:
  /// Opens `plain`, or else its gzipped form.
  explicit IdxFile(const fs::path& plain) : path_(plain.string()) {
    if (!fs::exists(path_)) path_ += ".gz";
    if (!fs::exists(path_)) throw std::runtime_error("found no " + plain.string() + "[.gz]");
    if (!fs::is_regular_file(path_)) fail("not a regular file");
    file_.reset(gzopen(path_.c_str(), "rbe"));  // zlib passes a plain file through
    if (!file_) fail(std::generic_category().message(errno));
  }

  Bytes read_images() {
    const std::size_t count = read_count(3);
    const std::int64_t rows = read_word();
    const std::int64_t columns = read_word();
    if (rows != side || columns != side) {
      fail("its images are " + to_string(rows) + "x" + to_string(columns) + ", not 28x28");
    }
    return read_elements(count * pixels);
  }

  Bytes read_labels(std::size_t images) {
    const std::size_t count = read_count(1);
    if (count != images) fail(to_string(count) + " labels for " + to_string(images) + " images");
    Bytes labels = read_elements(count);
    const auto largest = std::max_element(labels.begin(), labels.end());
    if (*largest >= classes) {
      fail("sample " + to_string(largest - labels.begin()) + " has label " + to_string(*largest) +
           ", not 0 to 9");
    }
    return labels;
  }

 private:
  [[noreturn]] void fail(const std::string& fault) const {
    throw std::runtime_error(path_ + ": " + fault);
  }

  /// Reads up to `size` bytes. The buffer grows gradually, so a wrong header cannot exhaust memory.
  Bytes read(std::size_t size) {
    constexpr std::size_t chunk = 1 << 20;
    Bytes bytes;
    while (bytes.size() < size && gzeof(file_.get()) == 0) {
      const std::size_t start = bytes.size();
      bytes.resize(std::min(size, start + chunk));
      bytes.resize(start + gzfread(&bytes[start], 1, bytes.size() - start, file_.get()));

      int code = Z_OK;
      const char* message = gzerror(file_.get(), &code);  // zlib's message begins with the path
      if (code == Z_BUF_ERROR) fail("truncated: the gzip stream ends early");
      if (code == Z_DATA_ERROR) throw std::runtime_error(message + std::string(" (damaged gzip)"));
      if (code != Z_OK) throw std::runtime_error(message);
    }
    return bytes;
  }

  std::uint32_t read_word() {
    const Bytes bytes = read(4);
    if (bytes.size() < 4) fail("truncated: the IDX header ends early");
    std::uint32_t word = 0;
    for (const std::uint8_t byte : bytes) word = word << 8 | byte;
    return word;
  }

  std::size_t read_count(std::uint32_t dimensions) {
    const std::uint32_t expected = 0x800 + dimensions;
    if (const std::uint32_t magic = read_word(); magic != expected) {
      fail("its IDX magic number is " + to_string(magic) + ", not " + to_string(expected));
    }
    const std::size_t count = read_word();
    if (count == 0) fail("it has no samples");
    return count;
  }

  Bytes read_elements(std::size_t size) {
    Bytes bytes = read(size + 1);  // asking for more also makes zlib verify the checksum
    const std::string promised = "the " + to_string(size) + " bytes that its header promises";
    if (bytes.size() > size) fail("it is longer than " + promised);
    if (bytes.size() < size) fail("truncated: " + to_string(bytes.size()) + " of " + promised);
    return bytes;
  }

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_{nullptr, gzclose};
};

}  // namespace

Split read_split(const fs::path& folder, const std::string& prefix) {
  if (!fs::is_directory(folder))
    throw std::runtime_error("'" + folder.string() + "' is not a folder");
  Split split;
  split.images = IdxFile(folder / (prefix + "-images-idx3-ubyte")).read_images();
  split.labels =
      IdxFile(folder / (prefix + "-labels-idx1-ubyte")).read_labels(split.images.size() / pixels);
  return split;
}

}  // namespace fashion_mnist
