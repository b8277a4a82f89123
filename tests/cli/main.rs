//! The command line, run as a user runs it.

mod arrays;
mod cases;
mod check;
mod commands;
mod doors;
mod faults;
mod fields;
mod folders;
mod limits;
mod memory;
mod numbers;
mod records;
mod report;
mod saving;
mod support;
mod tables;
