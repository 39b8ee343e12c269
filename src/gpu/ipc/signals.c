/* Ordering streams across processes, with words in pinned shared memory. No kernel runs while a
 * stream waits for one, so the GPU turns to the peer at once. */
#include "gpu/ipc/state.h"

/* Waits compare cyclically. This is ahead of any round that is on a stream, or soon could be. */
#define FAR_AHEAD (1U << 29)

static mu_words *words_of(const mu_team *team, int64_t member) {
    return &team->ipc->words[team->first_area + member];
}

static void *on_device(const mu_team *team, _Atomic uint32_t *word) {
    return (char *)team->ipc->device_words + ((char *)word - (char *)team->ipc->words);
}

static muster_status write_word(const mu_team *team, mu_stream *stream, _Atomic uint32_t *word,
                                uint32_t value) {
    return MU_CUDA(team->ipc->cuda, cuStreamWriteValue32_v2, stream, on_device(team, word), value,
                   0);
}

static muster_status await_word(const mu_team *team, mu_stream *stream, _Atomic uint32_t *word,
                                uint32_t value) {
    return MU_CUDA(team->ipc->cuda, cuStreamWaitValue32_v2, stream, on_device(team, word), value,
                   MU_CUDA_WAIT_AT_LEAST);
}

void mu_team_notify(const mu_team *team) {
    const mu_segment *segment = team->ipc->gpu->segment;
    MU_EACH_MEMBER(member, mu_team_others(team))
        mu_event_count_notify(&mu_segment_head(segment, team->ranks[member])->wakeups);
}

muster_status mu_signal(mu_team *team, mu_stream *stream, int counter, uint64_t value) {
    MU_TRY(
        write_word(team, stream, &words_of(team, team->self)->reached[counter], (uint32_t)value));
    mu_team_area(team, team->self)->promised[counter] = value;
    mu_team_notify(team);
    return MUSTER_OK;
}

bool mu_signal_is_reached(const mu_team *team, int64_t member, int counter, uint64_t value) {
    return (int32_t)(words_of(team, member)->reached[counter] - (uint32_t)value) >= 0;
}

typedef struct promise {
    const _Atomic uint64_t *made;
    uint64_t value;
} promise;

static bool is_made(const void *arg) {
    const promise *wanted = arg;
    return *wanted->made >= wanted->value;
}

muster_status mu_signal_await(mu_team *team, mu_stream *stream, mu_members members, int counter,
                              uint64_t value) {
    MU_EACH_MEMBER(member, members) {
        promise wanted = {&mu_team_area(team, member)->promised[counter], value};
        MU_TRY(mu_gpu_await_host(team->ipc->gpu, is_made, &wanted, MU_NEVER));
        if (!mu_signal_is_reached(team, member, counter, value))
            MU_TRY(await_word(team, stream, &words_of(team, member)->reached[counter],
                              (uint32_t)value));
    }
    return MUSTER_OK;
}

muster_status mu_flags_raise(mu_team *team, mu_stream *stream, mu_members members,
                             mu_milestone milestone) {
    MU_EACH_MEMBER(member, members)
        MU_TRY(write_word(team, stream, &words_of(team, member)->flags[milestone][team->self], 1));
    return MUSTER_OK;
}

muster_status mu_flags_await(mu_team *team, mu_stream *stream, mu_members members,
                             mu_milestone milestone) {
    MU_EACH_MEMBER(member, members) {
        _Atomic uint32_t *flag = &words_of(team, team->self)->flags[milestone][member];
        MU_TRY(await_word(team, stream, flag, 1));
        MU_TRY(write_word(team, stream, flag, 0));
    }
    return MUSTER_OK;
}

static bool force_member(const mu_team *team, int64_t member) {
    bool undone = false;
    for (int counter = 0; counter < MU_COUNTERS; counter++) {
        uint32_t ahead = (uint32_t)mu_team_area(team, member)->promised[counter] + FAR_AHEAD;
        undone |= atomic_exchange(&words_of(team, member)->reached[counter], ahead) != ahead;
    }
    for (int milestone = 0; milestone < MU_MILESTONES; milestone++)
        undone |= !atomic_exchange(&words_of(team, team->self)->flags[milestone][member], 1);
    return undone;
}

bool mu_signals_force(mu_ipc *ipc) {
    bool undone = false;
    /* Other ranks wait for the same words, and must not trust what they then read. */
    *mu_segment_failed_flag(ipc->gpu->segment) = 1;
    for (const mu_team *team = ipc->teams; team < ipc->teams + ipc->team_count; team++) {
        MU_EACH_MEMBER(member, mu_team_others(team))
            undone |= force_member(team, member);
    }
    return undone;
}
