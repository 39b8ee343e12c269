// If a process group is named "gloo", DDP's logger casts its backend to ProcessGroupGloo without
// checking, and reads the number of threads from its options. So muster's backend begins with the
// same two members as that class, whose header cannot be included without Gloo's.
#pragma once

#include "settings.h"

namespace muster_torch {

class LikeGloo : public c10d::Backend {
  protected:
    LikeGloo(int rank, int size, c10::intrusive_ptr<Options> options)
        : Backend(rank, size), options_(std::move(options)) {
    }

  private:
    const std::shared_ptr<void> store_;
    const c10::intrusive_ptr<Options> options_;
};

} // namespace muster_torch
