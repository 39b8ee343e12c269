/* Ordering streams across processes, with words in pinned shared memory. No kernel runs while a
 * stream waits for one, so the GPU turns to the peer at once. */
#include "gpu/ipc/state.h"

/* Waits compare cyclically. This is ahead of any round that is on a stream, or soon could be. */
#define FAR_AHEAD (1U << 29)

static mu_words *words_of(const mu_party *party, int64_t member) {
    return &party->ipc->words[party->first_seat + member];
}

static void *on_device(const mu_party *party, _Atomic uint32_t *word) {
    return (char *)party->ipc->device_words + ((char *)word - (char *)party->ipc->words);
}

static muster_status write_word(const mu_party *party, mu_stream *stream, _Atomic uint32_t *word,
                                uint32_t value) {
    return MU_CUDA(party->ipc->cuda, cuStreamWriteValue32_v2, stream, on_device(party, word), value,
                   0);
}

static muster_status await_word(const mu_party *party, mu_stream *stream, _Atomic uint32_t *word,
                                uint32_t value) {
    return MU_CUDA(party->ipc->cuda, cuStreamWaitValue32_v2, stream, on_device(party, word), value,
                   MU_CUDA_WAIT_AT_LEAST);
}

muster_status mu_signal(mu_party *party, mu_stream *stream, mu_milestone milestone) {
    MU_TRY(write_word(party, stream, &words_of(party, party->self)->reached[milestone],
                      (uint32_t)party->rounds));
    mu_party_seat(party, party->self)->promised[milestone] = party->rounds;
    mu_party_ring(party);
    return MUSTER_OK;
}

bool mu_signal_is_reached(const mu_party *party, int64_t member, mu_milestone milestone,
                          uint64_t round) {
    return (int32_t)(words_of(party, member)->reached[milestone] - (uint32_t)round) >= 0;
}

typedef struct promise {
    const _Atomic uint64_t *made;
    uint64_t round;
} promise;

static bool is_made(const void *arg) {
    const promise *wanted = arg;
    return *wanted->made >= wanted->round;
}

muster_status mu_signal_await(mu_party *party, mu_stream *stream, mu_members members,
                              mu_milestone milestone, uint64_t round) {
    MU_EACH_MEMBER(member, members) {
        promise wanted = {&mu_party_seat(party, member)->promised[milestone], round};
        MU_TRY(mu_gpu_await_host(party->ipc->gpu, is_made, &wanted, MU_NEVER));
        if (!mu_signal_is_reached(party, member, milestone, round))
            MU_TRY(await_word(party, stream, &words_of(party, member)->reached[milestone],
                              (uint32_t)round));
    }
    return MUSTER_OK;
}

muster_status mu_flags_raise(mu_party *party, mu_stream *stream, mu_members members,
                             mu_milestone milestone) {
    MU_EACH_MEMBER(member, members)
        MU_TRY(
            write_word(party, stream, &words_of(party, member)->flags[milestone][party->self], 1));
    return MUSTER_OK;
}

muster_status mu_flags_await(mu_party *party, mu_stream *stream, mu_members members,
                             mu_milestone milestone) {
    MU_EACH_MEMBER(member, members) {
        _Atomic uint32_t *flag = &words_of(party, party->self)->flags[milestone][member];
        MU_TRY(await_word(party, stream, flag, 1));
        MU_TRY(write_word(party, stream, flag, 0));
    }
    return MUSTER_OK;
}

static bool force_party(const mu_party *party, mu_milestone milestone) {
    bool undone = false;
    MU_EACH_MEMBER(member, mu_party_others(party)) {
        uint32_t ahead = (uint32_t)mu_party_seat(party, member)->promised[milestone] + FAR_AHEAD;
        undone |= atomic_exchange(&words_of(party, member)->reached[milestone], ahead) != ahead;
        undone |= !atomic_exchange(&words_of(party, party->self)->flags[milestone][member], 1);
    }
    return undone;
}

bool mu_signals_force(mu_ipc *ipc) {
    bool undone = false;
    /* Other ranks wait for the same words, and must not trust what they then read. */
    *mu_segment_failed_flag(ipc->gpu->segment) = 1;
    for (const mu_party *party = ipc->parties; party < ipc->parties + ipc->party_count; party++) {
        undone |= force_party(party, MU_FILLED);
        undone |= force_party(party, MU_DRAINED);
    }
    return undone;
}
