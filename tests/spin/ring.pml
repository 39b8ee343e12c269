/* One channel of src/host/shm/channels.c, with the event count of src/base/futex.h and the way in which
 * src/op/progress.c goes to sleep. Every frame must arrive whole and in order, and nobody may sleep
 * for ever. Stores wait in a buffer, as on x86, so a missing fence shows.
 *
 * A unit of the byte ring stands for a cache line. Size 0 is a payload that fits its cell. */
#define CELLS 2
#define RING 4
#define LARGEST 2
#ifndef FRAMES
#define FRAMES 3
#endif

#define WRITER 0
#define READER 1

/* Addresses in shared memory. Each has one writer, who never reads it. */
#define NUMBER(cell) (cell)
#define FRAME(cell) (CELLS + (cell))
#define UNIT(count) (2 * CELLS + (count) % RING)
#define CELLS_READ (2 * CELLS + RING)
#define BYTES_READ (CELLS_READ + 1)

byte memory[BYTES_READ + 1];
chan unseen[2] = [4] of { byte, byte };
byte wakeups[2]; /* of two bits, so that it wraps */
bool asleep[2];

#define store(address, value) unseen[_pid] ! address, value
#define fence() empty(unseen[_pid])

inline mu_event_count_notify_fenced() {
    word = wakeups[1 - _pid];
    if
    :: word & 1 ->
        d_step { fence(); word = (wakeups[1 - _pid] == word); wakeups[1 - _pid] = (wakeups[1 - _pid] + word) % 4 }
        d_step { asleep[1 - _pid] = asleep[1 - _pid] && !word; word = 0 }
    :: else -> word = 0
    fi
}

inline mu_event_count_notify() {
#ifndef BUG_NO_FENCE
    fence();
#endif
    mu_event_count_notify_fenced()
}

/* Follows a poll that moved nothing. The first prepares to wait; the next poll is the last look. */
inline sleep_until_news() {
    if
    :: !ticket ->
        d_step { fence(); wakeups[_pid] = wakeups[_pid] | 1; ticket = wakeups[_pid] }
#ifdef BUG_NO_LAST_LOOK
        d_step { asleep[_pid] = (wakeups[_pid] == ticket); ticket = 0 }
#endif
    :: else -> d_step { asleep[_pid] = (wakeups[_pid] == ticket); ticket = 0 }
    fi;
    !asleep[_pid]
}

#define LEFT (RING - bytes % RING)
#define BYTES_AFTER (bytes + (size > LEFT -> LEFT : 0) + size)
#ifdef BUG_SKIPPED_UNITS_NOT_COUNTED
#define FITS (cells - cells_read < CELLS && bytes + size - bytes_read <= RING)
#else
#define FITS (cells - cells_read < CELLS && BYTES_AFTER - bytes_read <= RING)
#endif

inline choose_size() {
    atomic { select(size : 0 .. LARGEST) }
}

active proctype writer() {
    byte cells, bytes, cells_read, bytes_read, size, unit, word, ticket;
    bool owes_notification;
    choose_size();
    do
    :: cells < FRAMES ->
        if
        :: !FITS -> cells_read = memory[CELLS_READ]; bytes_read = memory[BYTES_READ]
        :: else
        fi;
        if
        :: FITS ->
            d_step { bytes = BYTES_AFTER; unit = size; ticket = 0 }
            do
            :: atomic { unit > 0 -> store(UNIT(bytes - unit), cells + 1); unit-- }
            :: else -> break
            od;
            store(FRAME(cells % CELLS), cells * (LARGEST + 1) + size);
            atomic { store(NUMBER(cells % CELLS), cells + 1); cells++ }
            if
            :: mu_event_count_notify(); owes_notification = false /* put, or the last of write_chunks */
            :: cells < FRAMES -> mu_event_count_notify_fenced(); owes_notification = true
            fi;
            choose_size()
        :: !FITS && owes_notification -> mu_event_count_notify(); owes_notification = false
        :: else -> sleep_until_news()
        fi
    :: else -> break
    od
}

active proctype reader() {
    byte cells, bytes, size, unit, word, ticket;
    bool owes_notification;
    do
    :: cells < FRAMES ->
        if
        :: memory[NUMBER(cells % CELLS)] == cells + 1 ->
            d_step {
                assert(memory[FRAME(cells % CELLS)] / (LARGEST + 1) == cells);
                size = memory[FRAME(cells % CELLS)] % (LARGEST + 1);
                bytes = BYTES_AFTER; unit = size; size = 0; ticket = 0
            }
            do
            :: d_step { unit > 0 -> assert(memory[UNIT(bytes - unit)] == cells + 1); unit-- }
            :: else -> break
            od;
            store(BYTES_READ, bytes);
            atomic { store(CELLS_READ, cells + 1); cells++ }
#ifndef BUG_READER_DOES_NOT_NOTIFY
            if
            :: mu_event_count_notify(); owes_notification = false
            :: cells < FRAMES -> owes_notification = true /* read_frames goes on */
            fi
#endif
        :: else ->
            if
            :: owes_notification -> mu_event_count_notify(); owes_notification = false
            :: else -> sleep_until_news()
            fi
        fi
    :: else -> break
    od
}

active proctype caches() {
    byte address, value;
end:
    do
    :: d_step { unseen[WRITER] ? address, value; memory[address] = value; address = 0; value = 0 }
    :: d_step { unseen[READER] ? address, value; memory[address] = value; address = 0; value = 0 }
    od
}
