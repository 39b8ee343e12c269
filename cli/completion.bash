# Completion of `muster` for bash. Commands and options come from its --help, so they match it.

_muster_offer() {
    mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen "$@" -- "$word")
}

# The lines of a command's help that describe an option, cut after the option's argument.
_muster_options() {
    "$tool" "$command" --help 2>/dev/null | sed -En 's/^ +(-[^ ]+( [^ ]+)*).*/\1/p'
}

_muster_takes_a_value() {
    [[ $1 == -* && " ${options//[$',\n']/ } " =~ \ "$1"\ +(--[a-z-]+\ )?[A-Z] ]]
}

# Sets `program` to the place of what `muster run` is to start, if the cursor has got there.
_muster_find_program() {
    for ((program = 2; program < COMP_CWORD; program++)); do
        if [[ ${COMP_WORDS[program]} == -- ]]; then
            ((program++))
            return
        elif [[ ${COMP_WORDS[program]} == [=:] ]] || _muster_takes_a_value "${COMP_WORDS[program]}"; then
            # bash makes words of the = in --grace=5 and of the : in HOST:PORT.
            [[ ${COMP_WORDS[program + 1]-} == = ]] || ((program++))
        elif [[ ${COMP_WORDS[program]} != -* ]]; then
            return
        fi
    done
}

_muster() {
    local tool=${1/#\~/$HOME} word=$2 previous=$3 command=${COMP_WORDS[1]} options program=$COMP_CWORD
    COMPREPLY=()
    if ((COMP_CWORD == 1)); then
        _muster_offer -W "--help --version $("$tool" --help | sed -En 's/^  ([a-z]+) .*/\1/p')"
        return
    fi
    options=$(_muster_options)
    [[ $command != run ]] || _muster_find_program
    if ((program < COMP_CWORD)); then
        return
    elif [[ $previous == --device ]]; then
        _muster_offer -W "cpu cuda"
    elif _muster_takes_a_value "$previous"; then
        return
    elif [[ $word == -* ]]; then
        _muster_offer -W "--help $(grep -oE -- '-[-a-z]+' <<<"$options")"
    elif [[ $command == bench ]]; then
        _muster_offer -W "all $("$tool" bench --help | sed -n '/^Operations/,/^$/{/^ /p}')"
    elif [[ $command == run && $word != */* ]]; then
        _muster_offer -c
    fi
}

# Where nothing is offered, bash completes file names.
complete -o default -F _muster muster
