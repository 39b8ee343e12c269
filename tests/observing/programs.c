#include "observing/programs.h"

#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char *output, *contents;

static const char *read_and_close(FILE *file, char **text) {
    CHECK(file && fseek(file, 0, SEEK_END) == 0);
    size_t length = ftell(file);
    free(*text);
    *text = test_alloc(length + 1);
    rewind(file);
    CHECK_EQ(fread(*text, 1, length, file), length);
    fclose(file);
    return *text;
}

int run_program(const char *const *words) {
    FILE *capture = tmpfile();
    posix_spawn_file_actions_t actions;
    CHECK(capture && posix_spawn_file_actions_init(&actions) == 0);
    posix_spawn_file_actions_adddup2(&actions, fileno(capture), STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, fileno(capture), STDERR_FILENO);
    pid_t child = 0;
    int status = 0;
    int error = posix_spawnp(&child, words[0], &actions, NULL, (char *const *)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    CHECK(error == ENOENT || (error == 0 && waitpid(child, &status, 0) == child));
    read_and_close(capture, &output);
    if (WIFSIGNALED(status))
        FAIL("%s ended with signal %d: %s", words[0], WTERMSIG(status), output);
    return error ? PROGRAM_ABSENT : WEXITSTATUS(status);
}

const char *program_output(void) {
    return output;
}

const char *expect_exit(int status, const char *const *words) {
    int actual = run_program(words);
    if (actual != status || strstr(output, "Sanitizer") || strstr(output, "runtime error"))
        FAIL("%s %s ended with status %d, and %d was expected: %s", words[0], words[1], actual,
             status, output);
    return output;
}

const char *file_text(const char *path) {
    return read_and_close(fopen(path, "r"), &contents);
}

void write_file(const char *path, const char *text, size_t length) {
    FILE *file = fopen(path, "w");
    CHECK(file && fwrite(text, 1, length, file) == length && fclose(file) == 0);
}

static char matched[PATH_MAX];

size_t count_paths(const char *pattern) {
    glob_t found = {0};
    if (glob(pattern, 0, NULL, &found) == 0)
        snprintf(matched, sizeof matched, "%s", found.gl_pathv[0]);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

const char *first_path(const char *pattern) {
    if (count_paths(pattern) == 0)
        FAIL("nothing matches %s", pattern);
    return matched;
}

int occurrences(const char *text, const char *piece) {
    int count = 0;
    size_t length = strlen(piece);
    for (; *text; text++)
        count += *text == *piece && strncmp(text, piece, length) == 0;
    return count;
}

void enter_test_folder(void) {
    CHECK(chdir(test_folder()) == 0);
}
