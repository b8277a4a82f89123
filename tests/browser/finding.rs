//! Finding a task, and links to it.

use serde_json::json;

use crate::browse;
use crate::support::*;

fn page_of(tasks: &[String]) -> String {
    let rows: Vec<_> = tasks.iter().map(|task| visit(0, "s", 1.0, json!({"task": task}))).collect();
    pipe("report -", lines(&rows)).ok()
}

#[test]
#[ignore = "needs Chromium"]
fn back_forward_and_pasted_links_move_between_tasks() {
    let found = browse(
        &run("report ROLLOUTS TRIALS").ok(),
        r##"const seen = [], look = () => seen.push([location.hash, text("#task h2"), text("#list [aria-current] a")]);
        const first = text("#task h2");
        for (const name of ["boil-0", "find-plant-3"]) await navigate(() => all("#list a").find((link) => link.textContent === name).click());
        await navigate(() => history.back()), look();
        await navigate(() => history.forward()), look();
        await visit("task=melt-1"), look();
        await visit("task=freeze 9");
        const absent = [text("#task"), all("#list [aria-current]").length];
        await navigate(() => history.go(-4));
        return [seen, absent, text("#task h2") === first];"##,
    );
    let seen =
        ["boil-0", "find-plant-3", "melt-1"].map(|name| [format!("#task={name}"), format!("Task {name}"), name.into()]);
    assert_eq!(found, json!([seen, ["There is no task \"freeze 9\" in this report.", 0], true]));
}

#[test]
#[ignore = "needs Chromium"]
fn long_names_are_told_apart_found_and_linked_to_across_reports() {
    let path = |room: &str, trial: u32| {
        let start = "/data/datasets/text-games/json_2.1.1/train/pick_heat_then_place_in_recep-Potato-None-GarbageCan";
        format!("{start}-{room}/trial_T20190908_0506{trial}_745514/game.tw-pddl")
    };
    let tasks =
        [path("kitchen-é", 33), path("kitchen-é", 34), path(&"hall".repeat(40), 35), path(&"hall".repeat(40), 36)];
    let probe = format!(
        r##"const names = texts("#list a"), links = all("#list a").map((link) => link.hash);
        const clipped = all("#list a").some((link) => link.scrollWidth > link.clientWidth);
        const search = (typed) => (enter("#list input", typed), all("#list a").map((link) => links.indexOf(link.hash)));
        return {{ names, links, clipped, found: [search("050634"), search({}), search({})] }};"##,
        json!(format!(" {} ", tasks[3])),
        json!(tasks[0])
    );
    let found = browse(&page_of(&tasks), &probe);
    for (name, trial) in found["names"].as_array().unwrap().iter().zip(33..) {
        assert!(name.as_str().unwrap().contains(&format!("0506{trial}")), "{name}");
    }
    assert_eq!((&found["clipped"], &found["found"]), (&json!(false), &json!([[1], [3], [0]])));

    // With other tasks beside it, the name is shortened in another way.
    let remade = page_of(&["first".into(), "x".repeat(200), tasks[1].clone()]);
    let probe = format!(
        r##"const open = () => all("#list tbody tr").findIndex((row) => row.hasAttribute("aria-current"));
        return [(await visit({}), open()), (await visit({}), open()), (await visit(`${{new URLSearchParams({{ task: {} }})}}`), open())];"##,
        found["links"][1],
        found["links"][0],
        json!(tasks[1])
    );
    assert_eq!(browse(&remade, &probe), json!([2, -1, 2]));
}

#[test]
#[ignore = "needs Chromium"]
fn trajectories_that_share_a_start_are_told_apart() {
    let names = ["rollout-0", "rollout-3", "worker-17/episode-00041/try", "worker-17/episode-00042/try"];
    let rows = names.map(|name| visit(0, "s", 1.0, json!({"trajectory": name})));
    let found = browse(&pipe("report -", lines(&rows)).ok(), r#"return texts(".line text");"#);
    assert_eq!(found, json!(["rollout-0", "rollout-3", "…ode-00041/try", "…ode-00042/try"]));
}

#[test]
#[ignore = "needs Chromium"]
fn an_exact_name_comes_first_whatever_the_spaces_around_it_and_enter_opens_it() {
    let tasks: Vec<_> = (10..40).chain([1]).map(|number| format!("boil-{number}")).collect();
    let probe = r##"enter("#list input", "  boil-1 ");
        const found = texts("#list a");
        all("#list input")[0].focus();
        await navigate(() => press("Enter"));
        enter("#list input", "melt");
        return [found[0], found.length, document.title, text("#position")];"##;
    assert_eq!(
        browse(&page_of(&tasks), probe),
        json!(["boil-1", 11, "boil-1 \u{b7} frontier-opd report", "No task matches"])
    );
}

#[test]
#[ignore = "needs Chromium"]
fn a_task_left_off_the_list_is_not_said_to_be_absent() {
    let tasks: Vec<_> = (0..6000).map(|number| format!("{}{number}", "<".repeat(95))).collect();
    let probe = format!(
        r##"enter("#list input", {0});
        await visit(`${{new URLSearchParams({{ task: {0} }})}}`);
        const absent = [text("#position"), text("#task")];
        enter("#list input", {1});
        return [...absent, text("#only-alike")];"##,
        json!(tasks[5999]),
        json!(tasks[1][..95])
    );
    for said in browse(&page_of(&tasks), &probe).as_array().unwrap() {
        assert!(said.as_str().unwrap().ends_with("left off the page."), "{said}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_command_for_a_task_that_is_not_drawn_can_be_pasted_into_a_shell() {
    // The text of the first tasks fills the page. The last two have names that a shell and the page would each spoil.
    let names = (0..400).map(|number| number.to_string()).chain(["it's $HOME; -x".into(), "long ".repeat(40)]);
    let row = |name: String| visit(0, "s", 1.0, json!({"job": name, "observation": "<".repeat(4000)}));
    let folder = Folder::new();
    folder.write("my rollouts.jsonl", lines(&names.map(row).collect::<Vec<_>>()));
    let mut report = folder.command("report --text --field task=job --budget 1");
    let page = Ran::from(report.arg("my rollouts.jsonl").output().unwrap()).ok();
    let probe = r##"for (let page = 0; page < 20; page++) all("#next")[0].click();
        return eachTask(() => text("#task pre"));"##;
    let commands: Vec<String> = serde_json::from_value(browse(&page, probe)).unwrap();
    assert_eq!(commands.len(), 2);
    for (command, start) in commands.iter().zip(["Task it's $HOME; -x: 1 of 1", "Task long long"]) {
        let script = format!("set -e; PATH={}; {command}", std::path::Path::new(BINARY).parent().unwrap().display());
        let printed = Ran::from(folder.program("sh", "-c").arg(script).output().unwrap()).ok();
        assert!(printed.starts_with(start) && command.contains("--budget=1"), "{command}: {printed}");
    }
}
