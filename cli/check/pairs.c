/* Transfers between pairs of ranks: each link by itself and timed, and then all of them at once. */
#include "check/check.h"

#include "bench/sizes.h"
#include "check/words.h"

#include <stdlib.h>
#include <string.h>

/* The first of a link's transfers also connects it. */
enum { TRANSFERS_PER_LINK = 4, MOST_NAMED = 16, MOST_EXCHANGED_BYTES = 4 << 20 };

static uint32_t first_word(int from, int to) {
    return (uint32_t)from * 0x9e3779b1U + (uint32_t)to * 0x85ebca6bU;
}

static bench_status verify_from(check_words *words, bench_job *job, int from) {
    char origin[32];
    snprintf(origin, sizeof origin, "rank %d", from);
    return check_words_verify(words, job, first_word(from, job->rank), 1, origin);
}

static bench_status move_words(bench_job *job, check_words *words, bench_kind kind, int peer) {
    bench_call call = {.kind = kind, .in = words->data, .out = words->data, .peer = peer};
    call.count = words->count;
    call.dtype = MUSTER_U32;
    BENCH_TRY(bench_muster.call(job, &call));
    return bench_finish(job);
}

/* Each transfer waits for the receiver's word, so that its clock covers all of it and no more. */
static bench_status send_on_link(bench_job *job, check_words *words, int to) {
    BENCH_TRY(check_words_fill(words, job, first_word(job->rank, to), 1));
    BENCH_TRY(
        bench_muster_check(job, muster_send(job->state, NULL, 0, MUSTER_U8, to, CHECK_ON_HOST)));
    for (int i = 0; i < TRANSFERS_PER_LINK; i++) {
        BENCH_TRY(bench_muster_check(
            job, muster_recv(job->state, NULL, 0, MUSTER_U8, to, CHECK_ON_HOST)));
        BENCH_TRY(move_words(job, words, BENCH_SEND, to));
    }
    return BENCH_OK;
}

/* Raises `*best`, in bytes a second. */
static bench_status receive_on_link(bench_job *job, check_words *words, int from, double *best) {
    BENCH_TRY(check_words_fill(words, job, ~first_word(from, job->rank), 0));
    BENCH_TRY(
        bench_muster_check(job, muster_recv(job->state, NULL, 0, MUSTER_U8, from, CHECK_ON_HOST)));
    for (int i = 0; i < TRANSFERS_PER_LINK; i++) {
        double start = bench_now();
        BENCH_TRY(bench_muster_check(
            job, muster_send(job->state, NULL, 0, MUSTER_U8, from, CHECK_ON_HOST)));
        BENCH_TRY(move_words(job, words, BENCH_RECV, from));
        double rate = (double)(words->count * sizeof(uint32_t)) / (bench_now() - start);
        *best = rate > *best ? rate : *best;
    }
    return verify_from(words, job, from);
}

/* Fills in a link to this rank for each round; one that it sits out keeps a speed of 0. */
static bench_status time_own_links(const check *c, bench_job *job, check_words *words,
                                   check_link *links) {
    for (int round = 0; round < check_count_rounds(job->size, c->all_pairs); round++) {
        int peer = check_partner(job->rank, round, job->size, c->all_pairs);
        check_link *link = &links[round];
        if (peer < 0)
            continue;
        if (job->rank < peer)
            BENCH_TRY(send_on_link(job, words, peer));
        BENCH_TRY(receive_on_link(job, words, peer, &link->bytes_per_second));
        if (job->rank > peer)
            BENCH_TRY(send_on_link(job, words, peer));
        const char *on_host = muster_group_transport(job->state, peer);
        link->from = peer;
        link->to = job->rank;
        link->is_local = !strcmp(on_host, "shm");
        snprintf(link->transport, sizeof link->transport, "%s",
                 job->stream ? muster_group_device_transport(job->state) : on_host);
    }
    return BENCH_OK;
}

/* A link may have been slow only because others shared its adapter or its processors, so the
 * slowest are timed again while all else is still. `links` is rank 0's. */
static bench_status time_suspects_alone(bench_job *job, check_words *words, check_link *links,
                                        size_t count) {
    struct {
        int count;
        int ends[MOST_NAMED][2];
    } suspects = {0};
    check_link *chosen[MOST_NAMED] = {0};
    check_judge_links(links, count);
    for (check_link *link = links; link < links + count && suspects.count < MOST_NAMED; link++) {
        chosen[suspects.count] = link;
        suspects.ends[suspects.count][0] = link->from;
        suspects.ends[suspects.count][1] = link->to;
        suspects.count += link->is_slow;
    }
    BENCH_TRY(bench_muster_check(job, muster_broadcast(job->state, &suspects, sizeof suspects,
                                                       MUSTER_U8, 0, CHECK_ON_HOST)));
    for (int i = 0; i < suspects.count; i++) {
        double rate = 0;
        if (job->rank == suspects.ends[i][0])
            BENCH_TRY(send_on_link(job, words, suspects.ends[i][1]));
        if (job->rank == suspects.ends[i][1])
            BENCH_TRY(receive_on_link(job, words, suspects.ends[i][0], &rate));
        BENCH_TRY(bench_muster_check(job, muster_all_reduce(job->state, &rate, &rate, 1, MUSTER_F64,
                                                            MUSTER_MAX, CHECK_ON_HOST)));
        if (chosen[i] && rate > chosen[i]->bytes_per_second)
            chosen[i]->bytes_per_second = rate;
    }
    return BENCH_OK;
}

static const char *reach_of(const check_link *link) {
    return link->is_local ? "within a machine" : "between machines";
}

static const char *cure_for(const bench_job *job, const check_link *link) {
    if (!link->is_local)
        return "look at the adapters, cables and switch ports of both ends";
    return job->stream ? "compare these GPUs with the others in `nvidia-smi topo -m` and "
                         "`nvidia-smi nvlink -s`"
                       : "see what else runs on that machine, and which cores these ranks have";
}

static void report_kinds(const check *c, const bench_job *job, const check_link *links,
                         size_t count) {
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && check_links_are_alike(&links[first], &links[end]))
            check_record_link(c, job, &links[end++]);
        check_say(c, check_topic(job),
                  "%zu links over %s %s: median %.3g GB/s, from %.3g to %.3g, data verified",
                  end - first, links[first].transport, reach_of(&links[first]),
                  links[first].usual / 1e9, links[first].bytes_per_second / 1e9,
                  links[end - 1].bytes_per_second / 1e9);
    }
}

static void report_links(check *c, const bench_job *job, check_link *links, size_t count) {
    size_t slow = check_judge_links(links, count);
    size_t named = 0;
    report_kinds(c, job, links, count);
    for (const check_link *link = links; link < links + count && named < MOST_NAMED; link++) {
        if (!link->is_slow)
            continue;
        named++;
        check_warn_of_job(
            c, cure_for(job, link),
            "slow %s link from rank %d (host %s) to rank %d (host %s): %.3g GB/s, where %s "
            "%s usually gives %.3g",
            check_topic(job), link->from, c->host_names[link->from], link->to,
            c->host_names[link->to], link->bytes_per_second / 1e9, link->transport, reach_of(link),
            link->usual / 1e9);
    }
    int common = check_common_rank(links, count);
    if (slow > named)
        check_say(c, check_topic(job), "%zu more links are slow; --json lists all", slow - named);
    if (common >= 0)
        check_say(c, check_topic(job), "every slow link has rank %d (host %s) at one end", common,
                  c->host_names[common]);
}

/* `all` has room for every rank's links on rank 0. */
static bench_status time_and_judge(check *c, bench_job *job, check_words *words, check_link *all) {
    size_t rounds = check_count_rounds(job->size, c->all_pairs);
    size_t count = 0;
    BENCH_TRY(check_words_make(words, job, c->bytes));
    BENCH_TRY(time_own_links(c, job, words, all));
    BENCH_TRY(
        bench_muster_check(job, muster_gather(job->state, all, job->rank == 0 ? all : NULL,
                                              rounds * sizeof *all, MUSTER_U8, 0, CHECK_ON_HOST)));
    for (size_t i = 0; job->rank == 0 && i < rounds * job->size; i++) {
        if (all[i].bytes_per_second > 0)
            all[count++] = all[i];
    }
    BENCH_TRY(time_suspects_alone(job, words, all, count));
    report_links(c, job, all, count);
    if (count < (size_t)job->size * (job->size - 1))
        check_say(c, check_topic(job), "that is a sample of the links; --all-pairs tries them all");
    return BENCH_OK;
}

bench_status check_pairs(check *c, bench_job *job) {
    if (job->size == 1)
        return BENCH_OK;
    size_t rounds = check_count_rounds(job->size, c->all_pairs);
    check_link *links = calloc(rounds * (job->rank == 0 ? job->size : 1), sizeof *links);
    check_words words = {0};
    bench_status status = links ? time_and_judge(c, job, &words, links)
                                : bench_error(job, BENCH_FAILED, "out of memory");
    free(links);
    return check_words_free(&words, job, status);
}

/* ---- All at once ---- */

enum { MOST_PEERS = CHECK_MOST_RANKS_FOR_ALL_PAIRS - 1 };

typedef struct exchange {
    size_t bytes;
    int count;
    int peers[MOST_PEERS];
    check_words in[MOST_PEERS];
    check_words out[MOST_PEERS];
} exchange;

/* The receives come first: on a GPU, they must leave room for the sends to run. */
static bench_status run_exchange(bench_job *job, exchange *x) {
    muster_transfer transfers[2 * MOST_PEERS];
    for (int i = 0; i < x->count; i++) {
        int peer = x->peers[i];
        BENCH_TRY(check_words_make(&x->in[i], job, x->bytes));
        BENCH_TRY(check_words_make(&x->out[i], job, x->bytes));
        BENCH_TRY(check_words_fill(&x->in[i], job, first_word(job->rank, peer), 1));
        BENCH_TRY(check_words_fill(&x->out[i], job, 0, 0));
        size_t count = x->in[i].count;
        transfers[i] = (muster_transfer){MUSTER_RECV, x->out[i].data, count, MUSTER_U32, peer, 0};
        transfers[x->count + i] =
            (muster_transfer){MUSTER_SEND, x->in[i].data, count, MUSTER_U32, peer, 0};
    }
    const muster_call *how = MUSTER_CALL(.stream = job->stream);
    BENCH_TRY(bench_muster_check(job, muster_batch(job->state, transfers, 2 * x->count, how)));
    BENCH_TRY(bench_finish(job));
    for (int i = 0; i < x->count; i++)
        BENCH_TRY(verify_from(&x->out[i], job, x->peers[i]));
    return bench_muster_check(job, muster_barrier(job->state, CHECK_ON_HOST));
}

bench_status check_exchange(const check *c, bench_job *job) {
    if (job->size == 1)
        return BENCH_OK;
    char size[32];
    exchange x = {.bytes = c->bytes < MOST_EXCHANGED_BYTES ? c->bytes : MOST_EXCHANGED_BYTES};
    for (int round = 0; round < check_count_rounds(job->size, false); round++) {
        x.peers[x.count] = check_partner(job->rank, round, job->size, false);
        x.count += x.peers[x.count] >= 0;
    }
    bench_status status = run_exchange(job, &x);
    for (int i = 0; i < x.count; i++) {
        check_words_free(&x.in[i], job, status);
        check_words_free(&x.out[i], job, status);
    }
    if (status == BENCH_OK)
        check_say(c, check_topic(job), "%s to and from %d peer%s in one batch, data verified",
                  bench_size_text(x.bytes, size, sizeof size), x.count, x.count == 1 ? "" : "s");
    return status;
}
