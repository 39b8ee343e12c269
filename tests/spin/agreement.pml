/* One round of src/health/agreement.c, over the news of src/health/members.c, among three ranks
 * that all hold links to each other. Sets of ranks are bit masks.
 *
 * By default ranks crash, and one may be taken for lost though it is only slow. All who get
 * MUSTER_OK must have the same members, whatever min_size is. With PARTITIONS anybody may lose
 * anybody, and the same must hold if min_size is a majority. There are no deadlines here, so once
 * the faults stop every rank must finish without one. */
#define N 3
#define ALL 7
#define NOBODY N
#define BIT(rank) (1 << (rank))
#define COUNT(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1))
#ifdef PARTITIONS
#define MIN_SIZE 2
#else
#define MIN_SIZE 1
#endif

mtype = { GONE, JOIN, PROPOSE, ACCEPT, COMMIT };
chan links[N * N] = [7] of { mtype, byte, byte };
#define LINK(from, to) links[(from) * N + (to)]

byte gone[N];  /* in each rank's eyes */
byte dead;
byte finished; /* those that have seen the commit */
byte slow = NOBODY;
bool calm;
byte outcome; /* the members, once somebody has got MUSTER_OK */

/* These hold nothing from one step to the next. */
hidden byte i, from, coordinator, first, second;
hidden mtype type;

#define me _pid
#define IS_GONE(rank) (gone[me] & BIT(rank))
#define HEEDS(rank, peer) (!(gone[rank] & (BIT(rank) | BIT(peer))) && !(dead & BIT(rank)))

inline send(to, note, a, b) {
    if
    :: to != me && HEEDS(me, to) && HEEDS(to, me) -> assert(nfull(LINK(me, to))); LINK(me, to) ! note, a, b
    :: else
    fi
}

inline announce(note, a, b) {
    for (i : 0 .. N - 1) { send(i, note, a, b) }
}

inline discard_unheeded() {
    for (i : 0 .. N - 1) {
        do
        :: !HEEDS(me, i) && len(LINK(i, me)) > 0 -> LINK(i, me) ? _, _, _
        :: else -> break
        od
    }
}

/* The lost rank is told too, and then shunned. One that hears of its own loss shuns everybody. */
inline learn_gone(lost) {
    if
    :: !IS_GONE(lost) -> announce(GONE, lost, 0); gone[me] = gone[me] | BIT(lost); discard_unheeded()
    :: else
    fi
}

inline start_round() {
    joined_with = NOBODY; accepted = 0; accepted_from_another = false; joined = 0; ballot = 0;
    gone_at_ballot = 255;
    for (i : 0 .. N - 1) { accepted_ballot[i] = 0 }
}

inline commit(survivors, backers) {
    announce(COMMIT, survivors, backers);
    finished = finished | BIT(me);
    if
#ifdef BUG_BACKERS_NOT_COUNTED
    :: called && (survivors & BIT(me)) && COUNT(survivors) >= MIN_SIZE ->
#else
    :: called && (survivors & BIT(me)) && backers >= MIN_SIZE ->
#endif
        assert(outcome == 0 || outcome == survivors);
        outcome = survivors
    :: else
    fi;
    start_round()
}

inline find_coordinator() {
    coordinator = 0;
    do
    :: coordinator < me && IS_GONE(coordinator) -> coordinator++
    :: else -> break
    od
}

inline handle(peer) {
    LINK(peer, me) ? type, first, second;
    find_coordinator();
    if
    :: type == GONE -> learn_gone(first)
    :: type != GONE && !(finished & BIT(me)) ->
        if
        :: type == JOIN -> joined = joined | BIT(peer); accepted_ballot[peer] = 0
        :: type == ACCEPT -> accepted_ballot[peer] = second
        :: type == COMMIT -> commit(first, second)
        :: type == PROPOSE && peer == coordinator ->
            accepted = first;
#ifndef BUG_ACCEPTED_LIST_FORGOTTEN
            accepted_from_another = true;
#endif
            send(peer, ACCEPT, 0, second)
        :: else
        fi
    :: else
    fi
}

#define HAS_ACCEPTED(rank) (IS_GONE(rank) || accepted_ballot[rank] == ballot)

inline coordinate() {
    if
#ifdef BUG_NO_SECOND_PROPOSAL
    :: gone_at_ballot == 255 ->
#else
    :: gone_at_ballot != COUNT(gone[me]) ->
#endif
        ballot++;
        gone_at_ballot = COUNT(gone[me]);
        accepted_ballot[me] = ballot;
        accepted = (accepted_from_another -> accepted : ALL & ~gone[me]);
        for (i : me + 1 .. N - 1) { send(i, PROPOSE, accepted, ballot) }
    :: else
    fi;
    if
#ifdef BUG_COMMIT_WITHOUT_ACCEPTS
    :: true ->
#else
    :: HAS_ACCEPTED(0) && HAS_ACCEPTED(1) && HAS_ACCEPTED(2) ->
#endif
        first = accepted; second = N - COUNT(gone[me]); commit(first, second)
    :: else
    fi
}

inline mu_agreement_step() {
    find_coordinator();
    if
    :: called && joined_with != coordinator ->
        joined_with = coordinator;
        joined = joined | (coordinator == me -> BIT(me) : 0);
        send(coordinator, JOIN, 0, 0)
    :: else
    fi;
    if
    :: coordinator == me && (joined | gone[me]) == ALL -> coordinate()
    :: else
    fi
}

/* A crash loses what the rank had queued, except that a commit leaves before its caller wakes. */
#define HAS_ENDED(peer) (!HEEDS(peer, me) && len(LINK(peer, me)) == 0)
#define IS_CUT_SHORT(peer) (dead & ~finished & BIT(peer))
#ifdef PARTITIONS
#define MAY_CRASH false /* to the others, that is one more partition */
#define IS_SUSPECT(peer) (!calm)
#else
#define MAY_CRASH (!calm && COUNT(dead) < N - 1)
#define IS_SUSPECT(peer) (!calm && (slow == NOBODY || slow == peer))
#endif

#define IS_OVER ((finished | dead | gone[me]) & BIT(me))
#define NEXT ((me + 1) % N)
#define LAST ((me + 2) % N)
#define EVENTS_FROM(peer) \
    :: d_step { len(LINK(peer, me)) > 0 -> from = peer; handle(from); has_news = !IS_OVER } \
    :: d_step { HEEDS(me, peer) && (HAS_ENDED(peer) || IS_CUT_SHORT(peer)) -> \
                from = peer; learn_gone(from); has_news = !IS_OVER } \
    :: d_step { HEEDS(me, peer) && IS_SUSPECT(peer) -> \
                from = peer; slow = (MIN_SIZE > 1 -> NOBODY : peer); learn_gone(from); has_news = !IS_OVER }

active [N] proctype rank() {
    bool called, has_news, accepted_from_another;
    byte joined_with = NOBODY, gone_at_ballot = 255, accepted, joined, ballot, accepted_ballot[N];
end:
    do
    EVENTS_FROM(NEXT)
    EVENTS_FROM(LAST)
    :: d_step { !called && !IS_OVER -> called = true; has_news = true }
    :: d_step { has_news && !IS_OVER -> mu_agreement_step(); has_news = false }
    :: d_step { MAY_CRASH && !(dead & BIT(me)) -> dead = dead | BIT(me); discard_unheeded();
                called = false; start_round(); has_news = false }
    od
}

active proctype weather() {
    calm = true;
    timeout -> assert((finished | dead | (gone[0] & 1) | (gone[1] & 2) | (gone[2] & 4)) == ALL)
}
