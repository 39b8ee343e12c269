#include "stalemate.h"

#include <muster.h>

#include <sstream>

#include <unistd.h>

namespace muster_torch {

// `text` is such as "rank 2" or "ranks 0-1,3".
static bool names_rank(const char *text, int rank) {
    std::istringstream list(text);
    std::string word;
    list >> word;
    for (int first = 0; list >> first; list.ignore()) {
        int last = first;
        if (list.peek() == '-')
            list.ignore() >> last;
        if (first <= rank && rank <= last)
            return true;
    }
    return false;
}

bool is_awaited_in_collective(const std::string &group_name, int job_rank) {
    bool found = false;
    auto look = [&](const muster_rank_report &report) {
        std::string_view operation = report.operation;
        found |= report.group == group_name && report.job_rank != job_rank &&
                 operation.find(" #") != operation.npos && !operation.starts_with("send") &&
                 !operation.starts_with("recv") && names_rank(report.waits_for, job_rank);
    };
    auto visit = [](const muster_rank_report *report, void *arg) {
        (*static_cast<decltype(look) *>(arg))(*report);
    };
    muster_inspect(getpid(), visit, &look);
    return found;
}

} // namespace muster_torch
