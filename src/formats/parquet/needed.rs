//! Which of a Parquet file's columns must be decoded. Its statistics often show that one cannot matter.

use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use parquet::basic::Type;
use parquet::file::statistics::{Statistics, ValueStatistics};

use crate::formats::table::Paths;
use crate::records::{Field, Lookalike, Role, Rules};

/// The columns that the rules may look at. If one that must be there is not, all of them, for the message.
pub(super) fn needed_columns(metadata: &ArrowReaderMetadata, rules: &Rules) -> Vec<usize> {
    let columns = metadata.schema().fields();
    let (all, paths) = (0..columns.len(), Paths::find(columns, rules));
    let has = |field: Field| paths.fields[field as usize].is_some();
    if rules.demands.own_fields || rules.demands.role == Role::Trials || rules.expected().any(|field| !has(field)) {
        return all.collect();
    }
    let has_every_state = is_never_null(metadata, rules.fields.source(Field::State));
    let fields = Field::ALL.iter().filter(|&&field| !rules.can_skip(field, has, has_every_state));
    let found = fields.filter_map(|&field| paths.fields[field as usize].as_ref());
    let could_matter = |class: Lookalike, name: &str| {
        // Where every row has the field itself, nothing that looks like it is looked at.
        !is_never_null(metadata, rules.fields.source(class.field()))
            && extremes(metadata, name).is_none_or(|extremes| class.could_be_among(extremes))
    };
    let lookalikes =
        paths.lookalikes.iter().filter(|(class, name, _)| could_matter(*class, name)).map(|(.., path)| path);
    let needed: Vec<_> = found.chain(lookalikes).map(|path| path.column).collect();
    all.filter(|column| needed.contains(column)).collect()
}

/// The statistics that each row group has for the values of this field, or for its items if it is a list.
fn statistics<'m>(metadata: &'m ArrowReaderMetadata, name: &str) -> Option<(Type, Vec<&'m Statistics>)> {
    let leaves = metadata.parquet_schema().columns();
    let leaf = leaves.iter().position(|leaf| match leaf.path().string().strip_prefix(name) {
        Some(rest) => rest.is_empty() || (rest.starts_with('.') && leaf.max_rep_level() > 0),
        None => false,
    })?;
    let groups = metadata.metadata().row_groups().iter().map(|group| group.column(leaf).statistics());
    Some((leaves[leaf].physical_type(), groups.collect::<Option<_>>()?))
}

/// Whether every row has a value for this field. That cannot be told of floats, since NaN stands for null too.
fn is_never_null(metadata: &ArrowReaderMetadata, name: &str) -> bool {
    statistics(metadata, name).is_some_and(|(stored_as, groups)| {
        matches!(stored_as, Type::BOOLEAN | Type::INT32 | Type::INT64 | Type::BYTE_ARRAY)
            && groups.iter().all(|group| group.null_count_opt() == Some(0))
    })
}

/// The least and the greatest of a field's numbers.
fn extremes(metadata: &ArrowReaderMetadata, name: &str) -> Option<[f64; 2]> {
    fn of<T: Copy>(values: &ValueStatistics<T>, as_float: fn(T) -> f64) -> Option<[f64; 2]> {
        Some([*values.min_opt()?, *values.max_opt()?].map(as_float))
    }
    let (_, groups) = statistics(metadata, name)?;
    groups.iter().try_fold([f64::INFINITY, f64::NEG_INFINITY], |[least, greatest], group| {
        let [group_least, group_greatest] = match group {
            Statistics::Int32(values) => of(values, f64::from)?,
            Statistics::Int64(values) => of(values, |value| value as f64)?,
            Statistics::Float(values) => of(values, f64::from)?,
            Statistics::Double(values) => of(values, f64::from)?,
            _ => return None,
        };
        Some([least.min(group_least), greatest.max(group_greatest)])
    })
}
