//! A pickle is never loaded. This says so, and gives the lines of Python that convert one.

pub(super) fn pickle_advice(name: &str) -> String {
    let load = match name.ends_with(".pkl") || name.ends_with(".pickle") {
        true => format!("import json, pickle\n    data = pickle.load(open({name:?}, \"rb\"))"),
        false => {
            format!("import json, torch\n    data = torch.load({name:?}, map_location=\"cpu\", weights_only=True)")
        }
    };
    format!(
        "this is a pickle. Loading one can run any code, so it is never loaded here. \
        If you trust it, convert it in Python:\n\n    {load}{RECORDS_TO_JSONL}"
    )
}

/// Writes `data`: a dump of slime, a list of records, a DataFrame, or a dict of columns whose other entries hold for
/// every row.
const RECORDS_TO_JSONL: &str = r#"
    if isinstance(data, dict) and "rollout_id" in data and data.keys() & {"samples", "rollout_data"}:
        from frontier_opd.adapters import from_slime
        data = from_slime(data).columns()
    data = data.to_dict("records") if hasattr(data, "columns") else data
    if isinstance(data, dict):
        columns = {k: v for k, v in data.items() if isinstance(v, (list, tuple)) or getattr(v, "ndim", 0)}
        data = [data | dict(zip(columns, row)) for row in zip(*columns.values(), strict=True)]

    lines = [json.dumps(row, default=lambda value: value.tolist()) + "\n" for row in data]
    open("converted.jsonl", "x").writelines(lines)"#;
