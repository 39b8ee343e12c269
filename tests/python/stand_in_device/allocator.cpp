#include "allocator.h"

#include "streams.h"

#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace stand_in {

constexpr int POISON = 0xee;
constexpr size_t SMALLEST_BLOCK = 512;

struct Block {
    void *data;
    size_t capacity;
    mu_stream *stream;
    size_t bytes = 0;
    int owners = 0; // a tensor's storage, and a graph
    std::set<mu_stream *> other_streams{};
    std::vector<mu_event *> last_uses{};
};

static void poison(const Block &block) {
    launch(block.stream, [data = block.data, bytes = block.bytes] {
        std::memset(data, POISON, bytes);
        return true;
    });
}

// As PyTorch's allocator does, it goes on while any thread captures a graph.
struct Relaxed {
    int mode = CAPTURE_MODE_RELAXED;

    Relaxed() {
        cuThreadExchangeStreamCaptureMode(&mode);
    }
    ~Relaxed() {
        cuThreadExchangeStreamCaptureMode(&mode);
    }
};

class Allocator : public c10::Allocator {
  public:
    c10::DataPtr allocate(size_t bytes) override {
        if (bytes == 0)
            return {nullptr, device()};
        std::lock_guard lock(mutex_);
        recycle();
        Block *block = take(std::bit_ceil(std::max(bytes, SMALLEST_BLOCK)), current_stream());
        block->bytes = bytes;
        block->owners = 1;
        if (reserved_ && is_capturing(block->stream)) {
            block->owners++;
            reserved_->push_back(block);
        }
        return {block->data, block, drop, device()};
    }

    void copy_data(void *to, const void *from, size_t bytes) const override {
        launch(current_stream(), [=] { return std::memcpy(to, from, bytes) != nullptr; });
    }

    static Allocator &instance() {
        static auto *const only = new Allocator; // outlives every tensor
        return *only;
    }

    void record_use(Block &block, mu_stream *stream) {
        std::lock_guard lock(mutex_);
        if (stream != block.stream)
            block.other_streams.insert(stream);
    }

    void release(Block &block) {
        std::lock_guard lock(mutex_);
        if (--block.owners == 0)
            dropped_.push_back(&block);
        else if (block.other_streams.empty() && is_capturing(block.stream))
            poison(block);
        recycle();
    }

    void free_unused() {
        std::lock_guard lock(mutex_);
        recycle(); // records the other streams' last uses, which the second one then finds over
        DRIVER(cuCtxSynchronize());
        recycle();
        for (const auto &[key, block] : std::exchange(free_, {})) {
            DRIVER(cuMemFree_v2(block->data));
            delete block;
        }
    }

    std::optional<std::vector<Block *>> swap_reserved(std::optional<std::vector<Block *>> next) {
        std::lock_guard lock(mutex_);
        return std::exchange(reserved_, std::move(next));
    }

  private:
    static void drop(void *block) {
        instance().release(*static_cast<Block *>(block));
    }

    Block *take(size_t capacity, mu_stream *stream) {
        if (auto found = free_.find({stream, capacity}); found != free_.end())
            return free_.extract(found).mapped();
        Relaxed relaxed;
        void *data = nullptr;
        DRIVER(cuMemAlloc_v2(&data, capacity));
        return new Block{data, capacity, stream};
    }

    static bool is_idle(Block &block) {
        for (mu_stream *stream : std::exchange(block.other_streams, {})) {
            DRIVER(cuEventCreate(&block.last_uses.emplace_back(), 0));
            DRIVER(cuEventRecord(block.last_uses.back(), stream));
        }
        for (; !block.last_uses.empty(); block.last_uses.pop_back()) {
            if (!DRIVER(cuEventQuery(block.last_uses.back())))
                return false;
            DRIVER(cuEventDestroy_v2(block.last_uses.back()));
        }
        return true;
    }

    // Not during a capture, which would take the events and the poison into its graph.
    void recycle() {
        if (reserved_)
            return;
        for (Block *block : std::exchange(dropped_, {})) {
            if (is_idle(*block)) {
                poison(*block);
                free_.insert({{block->stream, block->capacity}, block});
            } else {
                dropped_.push_back(block);
            }
        }
    }

    std::mutex mutex_;
    std::multimap<std::pair<mu_stream *, size_t>, Block *> free_;
    std::vector<Block *> dropped_;
    std::optional<std::vector<Block *>> reserved_; // during a capture
};

c10::Allocator *allocator() {
    return &Allocator::instance();
}

void record_use(const c10::DataPtr &data, mu_stream *stream) {
    if (data)
        Allocator::instance().record_use(*static_cast<Block *>(data.get_context()), stream);
}

void free_unused() {
    Allocator::instance().free_unused();
}

void begin_reserving() {
    Allocator::instance().swap_reserved(std::vector<Block *>());
}

std::vector<Block *> end_reserving() {
    return Allocator::instance().swap_reserved(std::nullopt).value_or(std::vector<Block *>());
}

void release_reserved(const std::vector<Block *> &blocks, const std::vector<mu_stream *> &streams) {
    for (Block *block : blocks) {
        for (mu_stream *stream : streams)
            Allocator::instance().record_use(*block, stream);
        Allocator::instance().release(*block);
    }
}

} // namespace stand_in
