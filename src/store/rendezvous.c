/* A rendezvous's life: choosing the store, reaching it and leaving it. */
#include "base/clock.h"
#include "base/fork.h"
#include "base/hash.h"
#include "store/launcher.h"
#include "store/meeting.h"
#include "store/saved_error.h"

#include <inttypes.h>
#include <stdlib.h>

#define TIDYING_TIME (100 * MU_MS)
/* The version of the keys and their values. */
#define LAYOUT "1"

static muster_status check_options(const muster_options *options, bool joiner) {
    if (options->name && strlen(options->name) > MU_LONGEST_NAME)
        return mu_error(MUSTER_ERR_INVALID, "a group's name has at most %d bytes", MU_LONGEST_NAME);
    if (joiner && (options->rank != 0 || options->world_size != 0))
        return mu_error(MUSTER_ERR_INVALID, "a joiner is given its rank and size; leave them 0");
    if (options->world_size < 0 || options->world_size > MU_LARGEST_WORLD)
        return mu_error(MUSTER_ERR_INVALID, "world_size must be from 0 to %d, not %d",
                        MU_LARGEST_WORLD, options->world_size);
    if (options->world_size == 0 && options->rank != 0)
        return mu_error(MUSTER_ERR_INVALID, "rank %d was given without a world_size",
                        options->rank);
    if (options->rank < 0 || options->rank >= MU_MAX(options->world_size, 1))
        return mu_error(MUSTER_ERR_INVALID, "rank %d is outside a world_size of %d", options->rank,
                        options->world_size);
    return MUSTER_OK;
}

static muster_status choose_place(mu_rendezvous *rendezvous, const muster_options *options,
                                  mu_launcher *launcher) {
    muster_status status = mu_launcher_read(launcher);
    rendezvous->place = launcher->place;
    rendezvous->is_on_one_machine = launcher->is_on_one_machine && options->world_size == 0;
    if (options->world_size > 0) {
        int local_rank = launcher->kind ? launcher->place.local_rank : options->rank;
        rendezvous->place = (mu_place){options->rank, options->world_size, local_rank};
    }
    if (rendezvous->is_joiner)
        rendezvous->place = (mu_place){.local_rank = launcher->place.local_rank};
    if (options->world_size > 0 || rendezvous->is_joiner)
        return MUSTER_OK;
    if (status == MUSTER_OK && launcher->place.rank >= launcher->place.size)
        return mu_error(MUSTER_ERR_INVALID, "this process is a spare, which has no rank to open a "
                                            "group with; it should call muster_group_join");
    return status;
}

static muster_status find_store(const mu_rendezvous *rendezvous, const muster_options *options,
                                const mu_launcher *launcher, mu_launcher_store *store) {
    *store = (mu_launcher_store){0};
    if (options->rendezvous) {
        MU_TRY(mu_endpoint_parse(options->rendezvous, &store->endpoint));
        if (store->endpoint.kind == MU_TCP_STORE && store->endpoint.port == 0)
            return mu_refuse_text("a rendezvous's port", "above 0, for the other ranks to know it",
                                  options->rendezvous);
        return MUSTER_OK;
    }
    bool is_alone = rendezvous->place.size == 1;
    /* Each rank of a larger job may open a group of one; they must not meet. */
    if (is_alone && (options->world_size == 1 || !launcher->kind || !getenv("MASTER_PORT")))
        return MUSTER_OK;
    return mu_launcher_find_store(launcher, store);
}

/* PyTorch's store listens everywhere whatever it is called, so jobs of several machines get away
 * with "localhost" on the first. It takes a sign of such a job to leave loopback. */
static void choose_reach(mu_rendezvous *rendezvous, const mu_launcher *launcher) {
    mu_site *site = &rendezvous->site;
    mu_own_name name = mu_classify_name(site->endpoint.name);
    if (site->endpoint.kind != MU_TCP_STORE || rendezvous->has_derived_address)
        return;
    bool is_on_one = launcher->is_on_one_machine && rendezvous->place.size <= launcher->place.size;
    bool has_sign = launcher->is_on_several_machines || name == MU_WILDCARD || *site->interface;
    rendezvous->lacks_sign_of_machines = !has_sign && !is_on_one;
    if (name != MU_NO_OWN_NAME)
        mu_site_set_reach(site, has_sign && !is_on_one);
}

static muster_status choose_store(mu_rendezvous *rendezvous, const muster_options *options,
                                  const mu_settings *settings, const mu_launcher *launcher) {
    mu_launcher_store store = {0};
    if (options->store) {
        mu_site_copy(&rendezvous->site, mu_store_site(options->store));
    } else {
        MU_TRY(find_store(rendezvous, options, launcher, &store));
        mu_site_init(&rendezvous->site, &store.endpoint, settings);
    }
    bool is_socket = store.endpoint.kind == MU_TCP_STORE || store.endpoint.kind == MU_LOCAL_STORE;
    rendezvous->is_hosted_by_a_rank = is_socket && !store.is_hosted_by_launcher;
    rendezvous->has_derived_address = store.job && store.endpoint.kind == MU_TCP_STORE;
    rendezvous->needs_roll_call = store.outlives_restarts;
    choose_reach(rendezvous, launcher);
    /* The length keeps a name with slashes from reading as another name's key. */
    const char *name = options->name ? options->name : "";
    snprintf(rendezvous->prefix, sizeof rendezvous->prefix,
             "/muster/" LAYOUT "/%" PRIx64 "/%zu:%s/", store.job, strlen(name), name);
    return MUSTER_OK;
}

static uint64_t series_of(const mu_rendezvous *rendezvous) {
    const char *label = rendezvous->site.endpoint.label;
    uint64_t hash = mu_hash_bytes((uint64_t)rendezvous->place.rank, label, strlen(label));
    return mu_hash_bytes(hash, rendezvous->prefix, strlen(rendezvous->prefix));
}

muster_status mu_rendezvous_create(const muster_options *options, const mu_settings *settings,
                                   bool joiner, mu_rendezvous **rendezvous, mu_place *place) {
    mu_launcher launcher;
    mu_address ignored;
    const muster_options defaults = {0};
    options = options ? options : &defaults;
    MU_TRY(check_options(options, joiner));
    if (*settings->interface)
        MU_TRY(mu_interface_address(settings->interface, AF_INET, &ignored));
    mu_rendezvous *made = calloc(1, sizeof *made);
    if (!made)
        return mu_out_of_memory();
    made->references = 1;
    made->fork_generation = mu_fork_generation();
    made->is_joiner = joiner;
    muster_status status = choose_place(made, options, &launcher);
    if (status == MUSTER_OK)
        status = choose_store(made, options, settings, &launcher);
    if (status != MUSTER_OK) {
        free(made);
        return status;
    }
    if (!joiner && made->site.endpoint.kind != MU_NO_STORE)
        mu_turn_queue(&made->turn, series_of(made));
    *rendezvous = made;
    *place = made->place;
    return MUSTER_OK;
}

mu_rendezvous *mu_rendezvous_retain(mu_rendezvous *rendezvous) {
    if (rendezvous)
        rendezvous->references++;
    return rendezvous;
}

void mu_rendezvous_release(mu_rendezvous *rendezvous) {
    if (!rendezvous || rendezvous->fork_generation != mu_fork_generation() ||
        --rendezvous->references > 0)
        return;
    mu_turn_end(&rendezvous->turn);
    mu_client_close(&rendezvous->client);
    mu_site_close(&rendezvous->site);
    free(rendezvous);
}

/* Peers can reach this machine the way that it reaches the store, unless that way is no network or
 * the store's name leads elsewhere for them. */
static muster_status choose_own_address(const mu_rendezvous *rendezvous, mu_address *local) {
    const mu_site *site = &rendezvous->site;
    *local = mu_address_loopback();
    if (site->endpoint.kind == MU_TCP_STORE && !mu_tcp_local_address(rendezvous->client->fd, local))
        return mu_error_errno(MUSTER_ERR_SYSTEM, "cannot read a socket's address");
    bool shows_no_way = site->endpoint.kind == MU_FILE_STORE || site->addresses.is_loopback_alias;
    if (*site->interface || (shows_no_way && !rendezvous->is_on_one_machine))
        MU_TRY(mu_interface_address(site->interface, local->any.sa_family, local));
    mu_address_set_port(local, 0);
    return MUSTER_OK;
}

muster_status mu_rendezvous_reach(mu_rendezvous *rendezvous, mu_wait_limit limit,
                                  mu_address *local) {
    if (rendezvous->site.endpoint.kind == MU_NO_STORE) {
        *local = mu_address_loopback();
        return MUSTER_OK;
    }
    muster_status status = mu_meeting_connect(rendezvous, limit);
    return status == MUSTER_OK ? choose_own_address(rendezvous, local)
                               : mu_meeting_blame_host(rendezvous, status);
}

muster_status mu_rendezvous_probe_address(const mu_settings *settings, mu_text *found) {
    const char *master = getenv("MASTER_ADDR");
    int family = master && strchr(master, ':') ? AF_INET6 : AF_INET;
    mu_address address = mu_address_loopback();
    mu_launcher launcher;
    bool has_several = mu_launcher_read(&launcher) == MUSTER_OK && launcher.is_on_several_machines;
    if (*settings->interface || has_several)
        MU_TRY(mu_interface_address(settings->interface, family, &address));
    mu_text_add_host(found, &address);
    return MUSTER_OK;
}

/* A rank's latest entry stays, to show that the rank is taken. The one before it can go. */
static void note_formed(mu_rendezvous *rendezvous) {
    mu_history *history = mu_history_lock(rendezvous->turn.series);
    int64_t obsolete = MU_MIN(history->last_formed, rendezvous->generation);
    bool is_latest_again = history->last_formed == rendezvous->generation;
    history->last_formed = MU_MAX(history->last_formed, rendezvous->generation);
    history->skipped_opens = 0;
    mu_history_unlock();
    if (obsolete == 0 || is_latest_again || !rendezvous->client || rendezvous->client->is_broken)
        return;
    rendezvous->client->limit = mu_wait_limit_for(TIDYING_TIME);
    mu_meeting_remove(rendezvous, mu_entry_key(rendezvous, obsolete, rendezvous->place.rank));
}

static void end_first_meeting(mu_rendezvous *rendezvous) {
    if (rendezvous->stage == MU_MET) {
        note_formed(rendezvous);
        return;
    }
    if (rendezvous->stage == MU_MEETING) {
        mu_error_set("rank %d gave up before the group had formed", rendezvous->place.rank);
        mu_rendezvous_fail(rendezvous, MUSTER_ERR_ABORTED, muster_last_error());
    }
    if (rendezvous->generation == 0) {
        mu_history_lock(rendezvous->turn.series)->skipped_opens++;
        mu_history_unlock();
    }
}

void mu_rendezvous_leave(mu_rendezvous *rendezvous) {
    mu_saved_error saved = mu_error_save();
    if (rendezvous->stage != MU_LEFT && !rendezvous->is_joiner &&
        rendezvous->site.endpoint.kind != MU_NO_STORE)
        end_first_meeting(rendezvous);
    rendezvous->stage = MU_LEFT;
    mu_turn_end(&rendezvous->turn);
    mu_client_close(&rendezvous->client);
    mu_site_leave(&rendezvous->site);
    mu_error_set("%s", saved.text);
}
