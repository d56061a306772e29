# Keeps the agent on PYTHONPATH in a script that overwrites the variable. bash reads this file
# through BASH_ENV. Before each command, a trap puts the agent's folder back. Before a command that
# reads $PYTHONPATH it removes the folder instead, so that the script sees its own value.

if [[ -n ${_HANGWATCH_BASH_ENV-} && -r $_HANGWATCH_BASH_ENV ]]; then
    . "$_HANGWATCH_BASH_ENV"
fi

__hangwatch_keep() {
    local site=${_HANGWATCH_SITE-} own=${PYTHONPATH-} command=$BASH_COMMAND
    # Turn -T off if the script sets a RETURN trap, or nested functions would inherit that too.
    [[ $command != trap*RETURN* ]] || set +T
    [[ -n $site ]] || return 0
    case $own in
    "$site" | "$site/." | ":$site") own= ;;
    "$site":*) own=${own#*:} ;;
    esac
    if [[ $command != *[\$\{]PYTHONPATH* ]]; then
        export PYTHONPATH=$site${own:+:$own}
    elif [[ $command == *PYTHONPATH=*[\$\{]PYTHONPATH*" "* && $command != export* &&
        $command != *\{PYTHONPATH[:+-]* ]]; then
        # As in `PYTHONPATH=src:$PYTHONPATH python`, where an empty value is the working directory.
        [[ -n $own ]] && PYTHONPATH=$site:$own || PYTHONPATH=:$site
    else
        PYTHONPATH=$own
    fi
}

# -T makes the trap fire inside functions too. Passing "$_" preserves that variable, and the
# redirection keeps the trap out of the output of `set -x`.
set -T
trap '{ __hangwatch_keep "$_"; } 2>/dev/null' DEBUG
