# Writes the files beside it, in a UTF-8 locale.
d <- data.frame(
  site = c("Zürich", "São Paulo", NA, "Zürich"), dose = c(0.5, 1.25, 1e5, -2), y = c(3, NA, 0, 7),
  flag = c(TRUE, FALSE, NA, TRUE), code = c("NA", "a b ", NA, "007"), note = c('5" pot', "a, b; c", "", 'say "a b"')
)
write.csv(d, "write.csv.txt")
write.csv2(d, "write.csv2.txt")
write.table(d, "write.table.txt")
write.table(d, "write.table-tabs.txt", sep = "\t", dec = ",")
