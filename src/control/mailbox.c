#include "control/control.h"

#include <stdlib.h>

static mu_letter *letter_at(mu_list *item) {
    return MU_CONTAINER(item, mu_letter, in_mailbox);
}

static mu_collective *collective_at(mu_list *item) {
    return MU_CONTAINER(item, mu_collective, in_mailbox);
}

void mu_mailbox_init(mu_mailbox *mailbox) {
    mu_list_init(&mailbox->mail);
    mu_list_init(&mailbox->running);
    for (int topic = 0; topic < MU_TOPIC_COUNT; topic++)
        mu_list_init(&mailbox->topics[topic]);
}

static void free_letters(mu_list *letters) {
    MU_LIST_EACH(item, letters) {
        free(letter_at(item));
    }
    mu_list_init(letters);
}

void mu_mailbox_free(mu_mailbox *mailbox) {
    MU_LIST_EACH(item, &mailbox->running) {
        mu_mailbox_cancel(collective_at(item));
    }
    free_letters(&mailbox->mail);
    for (int topic = 0; topic < MU_TOPIC_COUNT; topic++)
        free_letters(&mailbox->topics[topic]);
}

/* Mail pairs up by its order, so after one lost note no more of it is sent or taken. */
static void post(mu_control *control, int rank, mu_note_type type, uint64_t key, const void *data,
                 size_t length) {
    if (!control->out_of_memory)
        mu_links_send(control, rank, MU_NOTE_WITH(type, &key, data, length));
}

bool mu_mailbox_receive(mu_control *control, int sender, mu_note *note) {
    mu_mailbox *mailbox = &control->mailbox;
    bool is_topic = note->type == MU_NOTE_TOPIC;
    uint64_t key = 0;
    if (!mu_note_take(note, &key, sizeof key) || (is_topic && key >= MU_TOPIC_COUNT))
        return false;
    mu_letter *letter = control->out_of_memory ? NULL : malloc(sizeof *letter + note->rest_length);
    if (!letter) {
        mu_control_need(control, NULL);
        return true;
    }
    *letter = (mu_letter){.sender = sender, .key = key, .length = note->rest_length};
    memcpy(letter->data, note->rest, note->rest_length);
    mu_list_append(is_topic ? &mailbox->topics[key] : &mailbox->mail, &letter->in_mailbox);
    control->news |= is_topic ? MU_NEWS_FOR_BACKENDS : 0;
    return true;
}

/* ---- Topics ---- */

void mu_mailbox_send(mu_control *control, int rank, mu_topic topic, const void *data,
                     size_t length) {
    post(control, rank, MU_NOTE_TOPIC, topic, data, length);
}

mu_letter *mu_mailbox_take(mu_mailbox *mailbox, mu_topic topic) {
    if (mu_list_empty(&mailbox->topics[topic]))
        return NULL;
    mu_letter *oldest = letter_at(mailbox->topics[topic].next);
    mu_list_remove(&oldest->in_mailbox);
    return oldest;
}

/* ---- Collectives ---- */

static int index_on(const mu_collective *collective, int64_t distance) {
    return (int)((collective->index + distance + collective->count) % collective->count);
}

static int rank_on(const mu_collective *collective, int64_t distance) {
    int index = index_on(collective, distance);
    return collective->members ? collective->members[index] : index;
}

static void fail_for_misfit(mu_control *control, int sender) {
    mu_verdict verdict = {.status = MUSTER_ERR_MISMATCH};
    mu_text text = MU_TEXT(verdict.text);
    mu_text_add(&text, "rank %d and rank %d run different versions of muster",
                mu_members_job_rank(control, sender), mu_members_job_rank(control, control->rank));
    mu_control_fail(control, &verdict);
}

/* Returns whether the round's mail has come. */
static bool take_mail(mu_control *control, mu_collective *collective, void *data, size_t length) {
    collective->awaited = rank_on(collective, -collective->distance);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed letter has left the list */
    MU_LIST_EACH(item, &control->mailbox.mail) {
        mu_letter *letter = letter_at(item);
        if (letter->sender != collective->awaited || letter->key != collective->key)
            continue;
        if (letter->length != length) {
            fail_for_misfit(control, letter->sender);
            return false;
        }
        if (length > 0)
            memcpy(data, letter->data, length);
        mu_list_remove(item);
        free(letter);
        return true;
    }
    return false;
}

/* A binomial tree. */
static bool broadcast_round(mu_control *control, mu_collective *collective) {
    int64_t reached = collective->distance;
    if (collective->index < reached && collective->index + reached < collective->count)
        post(control, rank_on(collective, reached), MU_NOTE_MAIL, collective->key,
             collective->items, collective->item_size);
    return collective->index < reached || collective->index >= 2 * reached ||
           take_mail(control, collective, collective->items, collective->item_size);
}

/* Bruck's algorithm: `known` holds the items of this rank and those before it, nearest first, and
 * doubles in each round. It sends only to ranks 2^k places on, which are known from the start. */
static bool all_gather_round(mu_control *control, mu_collective *collective) {
    int64_t have = collective->distance;
    size_t bytes = MU_MIN(have, collective->count - have) * collective->item_size;
    if (!collective->has_sent)
        post(control, rank_on(collective, have), MU_NOTE_MAIL, collective->key, collective->known,
             bytes);
    collective->has_sent = true;
    return take_mail(control, collective, collective->known + have * collective->item_size, bytes);
}

static void end(mu_collective *collective, mu_collective_state state) {
    size_t size = collective->item_size;
    bool has_items = state == MU_COLLECTIVE_DONE && !collective->is_broadcast && size > 0;
    for (int back = 0; has_items && back < collective->count; back++)
        memcpy((char *)collective->items + index_on(collective, -back) * size,
               collective->known + back * size, size);
    free(collective->known);
    collective->known = NULL;
    collective->state = state;
    mu_list_remove(&collective->in_mailbox);
}

void mu_mailbox_cancel(mu_collective *collective) {
    if (collective->state == MU_COLLECTIVE_RUNNING)
        end(collective, MU_COLLECTIVE_FAILED);
}

static mu_collective_state advance(mu_control *control, mu_collective *collective) {
    for (; collective->distance < collective->count; collective->distance *= 2) {
        if (!(collective->is_broadcast ? broadcast_round : all_gather_round)(control, collective))
            break;
        collective->has_sent = false;
    }
    if (collective->distance >= collective->count)
        return MU_COLLECTIVE_DONE;
    if (control->failed)
        return MU_COLLECTIVE_FAILED;
    return mu_control_now(control) >= collective->deadline ? MU_COLLECTIVE_TIMED_OUT
                                                           : MU_COLLECTIVE_RUNNING;
}

void mu_mailbox_start(mu_control *control, mu_collective *collective) {
    const int *members = collective->members;
    collective->distance = 1;
    collective->awaited = -1;
    collective->index = members ? 0 : control->rank;
    while (members && members[collective->index] != control->rank)
        collective->index++;
    mu_list_append(&control->mailbox.running, &collective->in_mailbox);
    control->node->stirred = true;
    if (collective->is_broadcast)
        return;
    collective->known = malloc(collective->count * collective->item_size + 1);
    if (!collective->known) {
        mu_control_need(control, NULL);
        end(collective, MU_COLLECTIVE_FAILED);
    } else if (collective->item_size > 0) {
        memcpy(collective->known, collective->item, collective->item_size);
    }
}

int64_t mu_mailbox_step(mu_control *control) {
    int64_t due = MU_NEVER;
    MU_LIST_EACH(item, &control->mailbox.running) {
        mu_collective *collective = collective_at(item);
        mu_collective_state state = advance(control, collective);
        if (state == MU_COLLECTIVE_RUNNING) {
            due = MU_MIN(due, collective->deadline);
        } else {
            end(collective, state);
            control->news |= MU_NEWS_FOR_CALLERS;
        }
    }
    return due;
}

int mu_mailbox_awaited(const mu_control *control, bool (*chosen)(const mu_control *, int rank)) {
    MU_LIST_EACH(item, &control->mailbox.running) {
        int awaited = collective_at(item)->awaited;
        if (awaited >= 0 && (!chosen || chosen(control, awaited)))
            return awaited;
    }
    return -1;
}
