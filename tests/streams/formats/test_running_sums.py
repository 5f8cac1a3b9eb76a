from spanjoin.streams.formats.running_sums import RunningSums


def test_it_reads_as_the_list_of_its_sums():
    sums, values = RunningSums([7, 1, 3]), [7, 8, 11]
    assert (len(sums), list(sums), sums[-1], sums[1:]) == (3, values, 11, [8, 11])
    assert values == sums == RunningSums([7, 1, 3])
    assert sums not in ([7, 1, 3], RunningSums([7, 1, 4]))
