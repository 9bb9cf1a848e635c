"""A Sphinx extension that gives the search page the messages of each troubleshooting entry.

Sphinx finds a page only if it has every word of the query, and a pasted error has words of its own.
docs/_static/error-search.js looks for these messages in the query instead. They are an entry's
heading, and what it sets in bold. Someone who describes a problem uses other words: see OWN_WORDS.
"""

from typing import Any

from docutils import nodes
from sphinx.application import Sphinx

_PAGE = "troubleshooting"
# A page's name, with an entry's anchor, and how people put the problem that it solves. A query must
# have all the words of one phrase, in any order and form. Of equal matches, the earlier is first.
OWN_WORDS = {
    "troubleshooting#watchdog-caught-collective-operation-timeout": "NCCL timeout, NCCL timed out, "
    "watchdog timeout, collective timeout, allreduce timeout, all reduce timeout, barrier timeout",
    "troubleshooting#timed-out-waiting-1800000ms-for-recv-operation-to-complete": "Gloo timeout, "
    "Gloo timed out",
    "troubleshooting#no-error-and-no-progress": "hang, deadlock, job freezes, training freezes, "
    "script freezes, DDP freezes, job frozen, training frozen, never finishes, nothing happens",
    "troubleshooting#address-already-in-use": "port in use, port taken, port busy, port conflict",
    "troubleshooting#the-client-socket-has-timed-out": "can't connect, cannot connect, firewall",
    "troubleshooting#cuda-out-of-memory": "OOM, not enough memory, memory full, memory leak, "
    "memory grows",
    "troubleshooting#child-failed": "process killed, rank killed, job killed, segfault, SIGKILL, "
    "segmentation fault, OOM killer, exit code",
    "troubleshooting#no-gpu": "to rank CPU, to rank no GPU",
    "troubleshooting#duplicate-gpu-detected": "ranks same GPU, processes same GPU",
    "troubleshooting#expected-to-have-finished-reduction-in-the-prior-iteration": "unused "
    "parameters error",
    "troubleshooting#damaged-checkpoint": "corrupt checkpoint, broken checkpoint",
    "troubleshooting#missing-key-s-in-state-dict": "module prefix, checkpoint won't load, "
    "can't load checkpoint",
    "troubleshooting#spawn-in-a-notebook": "spawn notebook, spawn Jupyter, spawn Colab",
    "troubleshooting#no-error-but-a-slow-job": "no speedup, not faster, GPU idle, low utilization",
    "troubleshooting#no-error-but-a-worse-model": "worse accuracy, worse loss, worse results, "
    "accuracy drops, not converging, doesn't converge",
    "out_of_memory": "model fit, batch fit, model too big, model too large, OOM, reduce memory use",
    "parallelism": "model fit, model too big, model too large, which parallelism, DDP or FSDP, "
    "DDP vs FSDP",
    "port_your_script": "convert script, port script, use multiple GPUs, use several GPUs",
    "multi_node": "multiple machines, several machines, two machines, multiple nodes",
    "fault_tolerance": "resume training, resume crash, preempted",
}


def _entry(section: nodes.section) -> dict[str, Any]:
    title = section[0].astext()
    marked = (node for node in section.findall(nodes.strong) if not node.astext().endswith(":"))
    return {
        "page": _PAGE,
        "anchor": section["ids"][0],
        "title": f"Troubleshooting > {title}",
        "messages": [title, *(node.astext() for node in marked)],
    }


def _add_entries(app: Sphinx, page: str, template: str, context: dict[str, Any], _: Any) -> None:
    if page == "search" and _PAGE in app.env.found_docs:
        sections = app.env.get_doctree(_PAGE).findall(nodes.section)
        innermost = (section for section in sections if not section.next_node(nodes.section))
        entries = {f"{_PAGE}#{each['anchor']}": each for each in map(_entry, innermost)}
        for docname, title in app.env.titles.items():
            if (name := docname.rpartition("/")[2]) in OWN_WORDS:
                entries[name] = {"page": docname, "title": title.astext(), "messages": []}
        context["entries"] = [
            entries.pop(name) | {"phrases": phrases.split(", ")}
            for name, phrases in OWN_WORDS.items()
            if name in entries
        ] + list(entries.values())


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("html-page-context", _add_entries)
    return {"parallel_read_safe": True}
