"""Reads the sessions that `replay --against` compares."""

from collections import Counter

from yarnsniff.analyze.sessions import find_sessions
from yarnsniff.cli.console import iter_results, print_problem_counts
from yarnsniff.cli.options import ReadOptions
from yarnsniff.cli.session_input import read_session
from yarnsniff.errors import YarnsniffError
from yarnsniff.replay.execution.target_comparison import SessionComparison
from yarnsniff.replay.options import Options
from yarnsniff.replay.planning.planner import Plan, make_plan
from yarnsniff.replay.session.capture_observations import ObservationCollector
from yarnsniff.replay.session.extraction import build_session
from yarnsniff.replay.session.file_format import is_session_file, load
from yarnsniff.replay.session.scrubber import mask_recorded_errors


def read_plans(
    options: ReadOptions, app: str | None, replay_options: Options
) -> tuple[list[Plan], list[SessionComparison]]:
    """Return the plan of the session that `app` selects, or of every session, and the skipped sessions."""
    paths, keep_commands = options.captures, replay_options.real_commands
    if not app and not options.call_filter and all(map(is_session_file, paths)):
        return [make_plan(mask_recorded_errors(load(path)), replay_options) for path in paths], []
    if app or any(map(is_session_file, paths)):
        return [make_plan(read_session(options, app, keep_commands), replay_options)], []
    reader, plans, skipped_sessions = options.open_reader(), [], []
    collector = ObservationCollector()
    for attempt in find_sessions(collector.collect(iter_results(reader)), should_keep_calls=lambda _: True):
        try:
            plans.append(make_plan(build_session(attempt, keep_commands, collector), replay_options))
        except YarnsniffError as error:
            skipped_sessions.append(SessionComparison(attempt.label, error=str(error)))
    print_problem_counts("Not decoded", Counter(reader.problems))
    if not plans:
        raise YarnsniffError(
            skipped_sessions[0].error if skipped_sessions else "there is no AM or localizer session to replay"
        )
    return plans, skipped_sessions
