"""Run only as much of a lesson as some of its names need."""

import ast

from everyrank._base.lessons import find_lesson


def names(tree, context):
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def defined_by(statement):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return set().union(*(names(target, ast.Store) for target in targets))
    return set()


def fills(statement, name):
    return isinstance(statement, ast.For) and f" {name}.append(" in ast.unparse(statement)


def used_by(tree):
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    own = parameters | names(tree, ast.Store) if isinstance(tree, ast.FunctionDef) else set()
    return names(tree, ast.Load) - own


def borrow(lesson, *wanted):
    """Return the lesson's imports, and its last definition of each name with all that it uses."""
    body = ast.parse(find_lesson(lesson).read()).body
    kept = {each for each in body if isinstance(each, ast.Import | ast.ImportFrom)}
    needs = [(name, len(body)) for name in wanted]
    for name, before in needs:
        earlier = [place for place in range(before) if name in defined_by(body[place])]
        later = range(earlier[-1], before) if earlier else ()
        for place in earlier[-1:] + [place for place in later if fills(body[place], name)]:
            if (statement := body[place]) not in kept:
                kept.add(statement)
                runs_later = isinstance(statement, ast.FunctionDef | ast.ClassDef)
                needs += [(n, before if runs_later else place) for n in used_by(statement)]
    namespace = {"__name__": "__main__"}
    exec(compile(ast.Module([s for s in body if s in kept], []), lesson, "exec"), namespace)
    return namespace
