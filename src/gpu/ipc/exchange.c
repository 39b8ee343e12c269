/* One exchange: the offers, then the rounds. */
#include "gpu/ipc/state.h"

/* The least that the driver gives an allocation to itself. */
#define SMALL_STAGING_BYTES (2 * MU_MIB)

size_t mu_ipc_direct_bytes = MU_MIB;
size_t mu_ipc_staging_bytes = 64 * MU_MIB;

typedef struct exchange {
    mu_team *team;
    const mu_plan *plan;
    mu_stream *stream;
    bool captured;
    mu_members readers; /* the others that take from this rank */
    mu_members sources; /* and those that it takes from */
    char *staging;      /* NULL unless this rank's offer is staged */
    const char *offered[MU_IPC_MOST_RANKS];
    bool any_staged;
    size_t longest; /* of any member's spans */
    size_t piece;   /* how much of each span one round moves */
} exchange;

static mu_offer *offer_of(const exchange *x, int64_t member) {
    return &mu_team_area(x->team, member)->offers[x->team->exchanges % 2];
}

static mu_members members_with_bytes(const mu_team *team, const mu_span *spans) {
    mu_members members = 0;
    MU_EACH_MEMBER(member, mu_team_others(team))
        members |= (mu_members)(spans[member].bytes > 0) << member;
    return members;
}

/* A bit for each of the members' ranks in the group. */
static uint32_t ranks_of(const mu_team *team, mu_members members) {
    uint32_t ranks = 0;
    MU_EACH_MEMBER(member, members)
        ranks |= 1U << team->ranks[member];
    return ranks;
}

static bool is_of_all(const mu_team *team) {
    return team == team->ipc->teams;
}

static size_t staging_parts(const exchange *x) {
    return x->plan->block_for_each ? x->team->count : 1;
}

static size_t staged_piece(const exchange *x) {
    return mu_ipc_staging_bytes / 2 / staging_parts(x) / MU_IPC_ALIGNMENT * MU_IPC_ALIGNMENT;
}

/* ---- Offers ---- */

static muster_status offer_staging(exchange *x, mu_offer *offer) {
    size_t part = MU_MIN(mu_round_up(offer->longest, MU_IPC_ALIGNMENT), staged_piece(x));
    bool large = 2 * part * staging_parts(x) > SMALL_STAGING_BYTES;
    mu_staging *staging = &x->team->staging[(x->captured ? MU_FOR_GRAPHS : MU_FOR_CALLS) + large];
    MU_TRY(mu_export_staging(x->team->ipc->exporter, staging,
                             large ? mu_ipc_staging_bytes : SMALL_STAGING_BYTES, &offer->place));
    x->staging = staging->data;
    offer->staged = true;
    offer->half_bytes = staging->bytes / 2;
    offer->stride = x->plan->block_for_each ? part : 0;
    return MUSTER_OK;
}

static muster_status make_offer(exchange *x) {
    const mu_plan *plan = x->plan;
    mu_offer *offer = offer_of(x, x->team->self);
    offer->captured = x->captured;
    offer->staged = offer->is_ready = false;
    offer->has_next = plan->has_next;
    offer->longest = 0;
    for (int member = 0; member < x->team->count; member++) {
        offer->given[member] = plan->given[member];
        offer->longest = MU_MAX(offer->longest, plan->given[member].bytes);
    }
    if (!x->readers || plan->meets)
        return MUSTER_OK;
    /* A graph would keep the readers' mappings of chunks that its owner may replace. */
    uint32_t readers = x->captured ? 0 : ranks_of(x->team, x->readers);
    bool direct =
        !plan->overwrites_input && plan->in_bytes > mu_ipc_direct_bytes &&
        mu_export(x->team->ipc->exporter, plan->in, plan->in_bytes, readers, &offer->place);
    offer->is_ready = direct && plan->has_previous && !is_of_all(x->team);
    return direct ? MUSTER_OK : offer_staging(x, offer);
}

static bool have_all_offered(const void *arg) {
    const mu_team *team = arg;
    MU_EACH_MEMBER(member, mu_team_others(team)) {
        if (mu_team_area(team, member)->offered < team->exchanges)
            return false;
    }
    return true;
}

muster_status mu_team_refuse_capture(const mu_team *team, int capturing, int other) {
    const mu_ledger *ledger = team->ipc->gpu->ledger;
    return mu_error(MUSTER_ERR_MISMATCH,
                    "rank %d captures a call in a CUDA graph, and rank %d does not",
                    mu_ledger_job_rank(ledger, team->ranks[capturing]),
                    mu_ledger_job_rank(ledger, team->ranks[other]));
}

/* The calls are known to match, and so do the offers' spans. */
static muster_status read_offers(exchange *x) {
    const mu_team *team = x->team;
    for (int member = 0; member < team->count; member++) {
        const mu_offer *offer = offer_of(x, member);
        if (offer->captured != x->captured)
            return x->captured ? mu_team_refuse_capture(team, team->self, member)
                               : mu_team_refuse_capture(team, member, team->self);
        x->any_staged |= offer->staged;
        x->longest = MU_MAX(x->longest, offer->longest);
    }
    x->piece = x->any_staged ? staged_piece(x) : x->longest;
    MU_EACH_MEMBER(member, x->plan->meets ? 0 : x->sources)
        MU_TRY(mu_import(team->ipc->importer, team->ranks[member], &offer_of(x, member)->place,
                         &x->offered[member]));
    return MUSTER_OK;
}

/* A member's next offer but one overwrites this. By then all have made the next, so they are done.
 */
static muster_status swap_offers(exchange *x) {
    mu_team *team = x->team;
    team->exchanges++;
    MU_TRY(make_offer(x));
    mu_team_area(team, team->self)->offered = team->exchanges;
    mu_team_notify(team);
    MU_TRY(mu_gpu_await_host(team->ipc->gpu, have_all_offered, team, MU_NEVER));
    return read_offers(x);
}

/* ---- Moving the piece of each span that starts `at` bytes in ---- */

static size_t piece_of(const exchange *x, mu_span span, size_t at) {
    return span.bytes > at ? MU_MIN(span.bytes - at, x->piece) : 0;
}

static size_t place_in_staging(const exchange *x, const mu_offer *offer, int64_t reader) {
    return (x->captured ? 0 : x->team->rounds % 2) * offer->half_bytes + reader * offer->stride;
}

static muster_status fill(const exchange *x, size_t at) {
    const mu_offer *offer = offer_of(x, x->team->self);
    MU_EACH_MEMBER(reader, x->staging ? x->readers : 0) {
        mu_span span = x->plan->given[reader];
        size_t bytes = piece_of(x, span, at);
        if (bytes > 0)
            MU_TRY(mu_cuda_copy(x->team->ipc->cuda, x->staging + place_in_staging(x, offer, reader),
                                x->plan->in + span.start + at, bytes, x->stream));
        if (!x->plan->block_for_each)
            break;
    }
    return MUSTER_OK;
}

static const char *source_of(const exchange *x, int member, size_t at) {
    int self = x->team->self;
    const mu_offer *offer = offer_of(x, member);
    if (member != self && offer->staged)
        return x->offered[member] + place_in_staging(x, offer, self);
    return (member == self ? x->plan->in : x->offered[member]) + offer->given[self].start + at;
}

static muster_status reduce(const exchange *x, size_t at) {
    const mu_signature *reduction = x->plan->reduction;
    mu_span span = x->plan->taken[0];
    mu_kernel_arguments arguments = {.count =
                                         piece_of(x, span, at) / mu_dtypes[reduction->dtype].size,
                                     .source_count = x->team->count,
                                     .dtype = reduction->dtype,
                                     .op = reduction->op};
    if (arguments.count == 0)
        return MUSTER_OK;
    arguments.out = x->plan->out + span.start + at;
    for (int member = 0; member < x->team->count; member++)
        arguments.sources[member] = source_of(x, member, at);
    return mu_ipc_reduce(x->team->ipc, &arguments, x->stream);
}

static bool has_no_failure(const void *ledger) {
    return !mu_ledger_machine_has_failure(ledger);
}

muster_status mu_team_await_health(const mu_team *team) {
    mu_gpu *gpu = team->ipc->gpu;
    return mu_gpu_await_host(gpu, has_no_failure, gpu->ledger, MU_NEVER);
}

static muster_status drain(const exchange *x, size_t at) {
    MU_TRY(mu_team_await_health(x->team));
    if (x->plan->reduction)
        return reduce(x, at);
    for (int member = 0; member < x->team->count; member++) {
        mu_span span = x->plan->taken[member];
        size_t bytes = piece_of(x, span, at);
        if (bytes > 0)
            MU_TRY(mu_cuda_copy(x->team->ipc->cuda, x->plan->out + span.start + at,
                                source_of(x, member, at), bytes, x->stream));
    }
    return MUSTER_OK;
}

/* ---- Rounds ---- */

static muster_status report_drained(mu_team *team, mu_stream *stream) {
    if (!team->owes_report)
        return MUSTER_OK;
    team->owes_report = false;
    return mu_signal(team, stream, MU_DRAINED, team->rounds);
}

/* Without staging, a member waits for its readers only at the end of its launch. */
static bool may_report_later(const exchange *x) {
    bool may = !x->any_staged;
    for (int member = 0; member < x->team->count; member++)
        may &= offer_of(x, member)->has_next;
    return may;
}

/* In a pair only the sender fills and only the receiver drains. Among all ranks each reports both,
 * so that no count falls behind, and since anyone may have been the last to read a half. */
static muster_status meet_for_round(const exchange *x, size_t at) {
    mu_team *team = x->team;
    if (x->staging && team->rounds > 2)
        MU_TRY(
            mu_signal_await(team, x->stream, mu_team_others(team), MU_DRAINED, team->rounds - 2));
    MU_TRY(fill(x, at));
    if (x->readers || (is_of_all(team) && !may_report_later(x)))
        MU_TRY(mu_signal(team, x->stream, MU_FILLED, team->rounds));
    return mu_signal_await(team, x->stream, x->sources, MU_FILLED, team->rounds);
}

static muster_status run_round(const exchange *x, size_t at) {
    mu_team *team = x->team;
    if (x->any_staged)
        MU_TRY(report_drained(team, x->stream));
    team->rounds++;
    if (!offer_of(x, MU_SENDER)->is_ready)
        MU_TRY(meet_for_round(x, at));
    MU_TRY(drain(x, at));
    team->owes_report = is_of_all(team) || x->sources;
    return may_report_later(x) ? MUSTER_OK : report_drained(team, x->stream);
}

/* It leaves all flags down and the staging free, whichever graph comes next. */
static muster_status capture_round(const exchange *x, size_t at) {
    MU_TRY(fill(x, at));
    MU_TRY(mu_flags_raise(x->team, x->stream, x->readers, MU_FILLED));
    MU_TRY(mu_flags_await(x->team, x->stream, x->sources, MU_FILLED));
    MU_TRY(drain(x, at));
    MU_TRY(mu_flags_raise(x->team, x->stream, x->sources, MU_DRAINED));
    return mu_flags_await(x->team, x->stream, x->readers, MU_DRAINED);
}

muster_status mu_ipc_exchange(mu_team *team, const mu_plan *plan, mu_stream *stream,
                              bool captured) {
    exchange x = {.team = team, .plan = plan, .stream = stream, .captured = captured};
    x.readers = plan->meets ? mu_team_others(team) : members_with_bytes(team, plan->given);
    x.sources = plan->meets ? mu_team_others(team) : members_with_bytes(team, plan->taken);
    MU_TRY(swap_offers(&x));
    size_t rounds = x.longest > 0 ? (x.longest - 1) / x.piece + 1 : plan->meets;
    for (size_t round = 0; round < rounds; round++)
        MU_TRY((captured ? capture_round : run_round)(&x, round * x.piece));
    if (!captured && !x.staging && !plan->meets)
        team->readers |= x.readers;
    return MUSTER_OK;
}

muster_status mu_ipc_end_exchanges(mu_team *team, mu_stream *stream) {
    mu_members readers = team->readers;
    team->readers = 0;
    MU_TRY(report_drained(team, stream));
    return mu_signal_await(team, stream, readers, MU_DRAINED, team->rounds);
}
